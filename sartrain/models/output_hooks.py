"""Rewriting a network so that its caller can change the outputs of chosen layers.

A registered forward hook would have to read the prior from module state, which threads share. Here the hook is an
argument of `forward`.
"""

import threading
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, fx, nn

OutputHook = Callable[[str, Tensor], Tensor]
_TRACING_LOCK = threading.Lock()


class _Tracer(fx.Tracer):
    """Traces into only the modules that contain a hooked layer, so that the others need not be traceable.

    During tracing, torch routes the module calls of every thread to it. Those of other threads are passed through.
    """

    def __init__(self, layers: Collection[str]) -> None:
        super().__init__()
        self.layers, self.thread_id = layers, threading.get_ident()

    def getattr(self, name: str, value: Any, proxies: dict[str, Any]) -> Any:
        return super().getattr(name, value, proxies) if threading.get_ident() == self.thread_id else value

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not any(layer.startswith(f"{name}.") for layer in self.layers)

    def call_module(self, module: nn.Module, forward: Callable, args: tuple, kwargs: dict) -> fx.Proxy:
        if threading.get_ident() != self.thread_id:
            return forward(*args, **kwargs)
        output, name = super().call_module(module, forward, args, kwargs), self.path_of_module(module)
        if name not in self.layers:
            return output
        return self.create_proxy("call_function", _call_hook, (None, name, output), {})


def _call_hook(hook: OutputHook, layer: str, output: Tensor) -> Tensor:
    return hook(layer, output)


def insert_output_hooks(network: nn.Module, layers: Collection[str]) -> nn.Module:
    """Return a module with the same weights that is called as `network(image, hook)`.

    Args:
        network: A module whose `forward` takes one tensor.
        layers: Names of its submodules. The output of each is replaced by `hook(name, output)`.
    """
    with _TRACING_LOCK:
        graph = _Tracer(layers).trace(network)
    (image,) = graph.find_nodes(op="placeholder")
    with graph.inserting_after(image):
        hook = graph.placeholder("hook")
    for node in graph.find_nodes(op="call_function", target=_call_hook):
        node.update_arg(0, hook)
    return fx.GraphModule(network, graph)
