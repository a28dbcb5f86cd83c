"""Converting sarnet to ONNX with `torch.export`, and verifying the graph on an image of another size."""

import textwrap
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from sarprep import UserError
from sartrain.onnx.postprocessing import Postprocessing
from sartrain.utils.onnx_sessions import create_session

if TYPE_CHECKING:
    from sartrain.onnx.graph import CanvasGraph

OPSET = 18
OUTPUT_NAMES = ("boxes", "scores", "labels", "corners")
CANVAS_PREFIX = "canvas/"  # of the run graph's names, in a standalone graph
TRACED_SHAPE = (96, 160)
VERIFIED_SHAPE = (250, 200)
VERIFIED_MIN_SCORE, SCORE_TOLERANCE = 0.02, 1e-3
MAX_CAUSE_LENGTH = 400


class ExportError(UserError):
    """The ONNX exporter or ONNX Runtime failed on a model, or the graph's output differs from torch's."""


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise `ExportError` with the root cause of any failure. The exporter and the runtime share no base class."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        message = textwrap.shorten(f"{type(cause).__name__}: {cause}", MAX_CAUSE_LENGTH)
        raise ExportError(f"The ONNX export failed with torch {torch.__version__}. {message}") from error


def clear_metadata(model: onnx.ModelProto) -> None:
    """Remove the exporter's metadata, which holds stack traces with local paths and is most of a graph's size."""
    for item in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.initializer):
        item.ClearField("metadata_props")
    model.graph.ClearField("value_info")


def _repeat_bands(image: np.ndarray, band_count: int) -> Tensor:
    """Return an (H, W) image in the shape of a graph's input."""
    return torch.from_numpy(image if band_count == 1 else np.stack([image] * band_count))


def _trace_module(
    module: nn.Module,
    extra_inputs: Mapping[str, Tensor],
    is_oriented: bool,
    band_count: int = 1,
    external_names: Collection[str] = (),
) -> onnx.ModelProto:
    """Return the graph of a module that takes an image and `extra_inputs`, without the weights in `external_names`."""
    inputs = {"image": _repeat_bands(np.zeros(TRACED_SHAPE, np.uint8), band_count), **extra_inputs}
    dynamic_shapes = [
        dict.fromkeys([0] if name.startswith(CANVAS_PREFIX) else range(values.ndim)[-2:], torch.export.Dim.DYNAMIC)
        for name, values in inputs.items()
    ]
    with warnings.catch_warnings(action="ignore"):  # torch and torchvision warn about their own internals
        # Given a module, `torch.onnx.export` would retry a failed capture with slower strategies.
        program = torch.export.export(module, tuple(inputs.values()), dynamic_shapes=dynamic_shapes, strict=False)
        converted = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=OUTPUT_NAMES if is_oriented else OUTPUT_NAMES[:3],
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert converted
        graph = converted.model.graph
        # While they are inputs, the optimiser cannot fold the weights into constants.
        for name in graph.initializers.keys() & external_names:
            weight = graph.initializers.pop(name)
            weight.const_value = None
            graph.inputs.append(weight)
        # ONNX Runtime fuses batch norm only after this. It does the rest of the optimisation itself, far faster.
        optimizer.fold_constants(converted.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(converted.model)
    model = converted.model_proto
    del model.graph.input[len(inputs) :]
    for axis, name in zip(model.graph.input[0].type.tensor_type.shape.dim[-2:], ("height", "width"), strict=True):
        axis.dim_param = name
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "detections"
    clear_metadata(model)
    return model


def _verify_graph(
    graph: bytes,
    weights: Mapping[str, np.ndarray],
    module: nn.Module,
    extra_inputs: Mapping[str, Tensor],
    band_count: int = 1,
) -> None:
    """Raise if the graph's best score differs from the module's. Some backbones fix the traced size in the graph."""
    image = np.random.default_rng(0).rayleigh(25, VERIFIED_SHAPE).clip(1, 255).astype(np.uint8)
    image[200:240, 170:182] = 240  # a ship, outside `TRACED_SHAPE`
    inputs = {"image": _repeat_bands(image, band_count), **extra_inputs}
    outputs = create_session(graph, weights, 1).run(None, {name: values.numpy() for name, values in inputs.items()})
    actual, expected = (scores.max(initial=0) for scores in (outputs[1], module(*inputs.values())[1].numpy()))
    if not abs(actual - expected) <= SCORE_TOLERANCE:
        raise ValueError(f"on a {VERIFIED_SHAPE} image the graph's best score is {actual:.4f}, torch's {expected:.4f}")


def build_run_graph(module: "CanvasGraph") -> bytes:
    """Return the graph that `OnnxBackend` runs. Its weights are external data, because the run already stores them."""
    # Stored graphs have these input names.
    extra_inputs = {"min_score": torch.tensor(VERIFIED_MIN_SCORE), "least_scores": torch.zeros(2, 3)}
    weights = {name: tensor.numpy() for name, tensor in module.model.state_dict().items() if tensor.is_floating_point()}
    with _convert_errors():
        model = _trace_module(
            module, extra_inputs, module.settings.is_oriented, module.band_count, [f"model.{name}" for name in weights]
        )
        for name, array in weights.items():
            stub = model.graph.initializer.add(name=f"model.{name}", dims=array.shape, data_type=onnx.TensorProto.FLOAT)
            stub.data_location = onnx.TensorProto.EXTERNAL
            stub.external_data.add(key="location", value="weights")
        graph = model.SerializeToString()
        _verify_graph(graph, weights, module, extra_inputs, module.band_count)
    return graph


def build_standalone_graph(
    run_graph: bytes, weights: Mapping[str, np.ndarray], postprocessing: Postprocessing
) -> onnx.ModelProto:
    """Return the graph that `sartrain export` writes: that of `build_run_graph`, its weights, and `postprocessing`.

    Reusing a run's stored graph avoids tracing the network, which takes most of an export's time.
    """
    canvas = onnx.load_model_from_string(run_graph)
    for stub in filter(onnx.external_data_helper.uses_external_data, canvas.graph.initializer):
        stub.CopyFrom(onnx.numpy_helper.from_array(weights[stub.name.removeprefix("model.")], stub.name))
    constants = np.array(postprocessing.threshold, np.float32), np.zeros((1, 1), np.float32)
    for value, array in zip(canvas.graph.input[1:], constants, strict=True):
        canvas.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    canvas = onnx.compose.add_prefix(canvas, CANVAS_PREFIX)

    examples = torch.ones(8, 4), torch.ones(8), torch.zeros(8, dtype=torch.int64), torch.ones(8, 4, 2)
    inputs = {value.name: example for value, example in zip(canvas.graph.output, examples, strict=False)}
    band_count = max(len(postprocessing.fitted.bands), 1)
    with _convert_errors():
        model = _trace_module(postprocessing, inputs, postprocessing.settings.is_oriented, band_count)
        nodes = [onnx.helper.make_node("Identity", ["image"], [f"{CANVAS_PREFIX}image"]), *canvas.graph.node]
        for index, node in enumerate(nodes):
            model.graph.node.insert(index, node)
        model.graph.initializer.extend(canvas.graph.initializer)
        del model.graph.input[1:]
        create_session(model.SerializeToString(), {}, 1)  # validates it
    return model
