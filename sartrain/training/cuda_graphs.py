"""Replaying a function as a CUDA graph, which removes Python overhead from the training step."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class CudaGraphFunction:
    """Calls `function`, from one graph for each set of shapes. The results are valid until the next call.

    A graph's activations stay in a private pool, so an eager call after a capture would need the memory twice.
    Only the first call warms up: later shapes differ just in their capacity for boxes or pixels, and are captured
    at once into the same pool.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}

    def _warm_up(self, arguments: tuple[Any, ...]) -> None:
        """Run on the capture stream, as autograd requires. cuDNN selects its kernels and the anchors are created."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # each stream has a cache of its own
        with torch.cuda.stream(self._stream):
            self._function(*arguments)
            # Host synchronisation is a recoverable error here. In a capture it would corrupt the process's CUDA state.
            mode = torch.cuda.get_sync_debug_mode()
            with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
            try:
                self._function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize()

    def __call__(self, *arguments: Any) -> Any:
        tensors = _list_tensors(arguments)
        key = _list_constants(arguments)
        if not self._graphs:
            self._warm_up(arguments)
        if key not in self._graphs:
            static, graph = pytree.tree_map_only(Tensor, Tensor.clone, arguments), torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
            with torch.cuda.stream(torch.cuda.current_stream()), capture:  # a failed capture leaves its stream set
                self._graphs[key] = graph, _list_tensors(static), self._function(*static)
        graph, inputs, result = self._graphs[key]
        for static_input, tensor in zip(inputs, tensors, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return result


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _list_constants(tree: Any) -> tuple[Any, ...]:
    """Return all that a graph takes as constant: the shapes of the tensors, and the other values."""
    return tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in pytree.tree_leaves(tree))
