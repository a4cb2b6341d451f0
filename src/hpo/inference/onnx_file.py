"""Writes a network as an ONNX file, quantises that to int8, and opens it in ONNX Runtime."""

import contextlib
import io
import logging
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hpo.core.errors import HpoError

if TYPE_CHECKING:
    import onnx
    from torch import Tensor, nn

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime's official builds send usage data to Microsoft.

_FEWEST_QUANTISED_VALUES = 4096


def write_onnx(
    module: "nn.Module", pixels: "Tensor", file: Path, outputs: Sequence[str], metadata: Mapping[str, str]
) -> None:
    """`pixels` is an example batch of two images. The file takes batches of any size."""
    import torch

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(
                module, (pixels,), input_names=["pixels"], output_names=list(outputs), dynamic_shapes=({0: "batch"},)
            )
        except torch.onnx.OnnxExporterError as error:
            raise HpoError(f"torch cannot export this model to ONNX: {error.__cause__ or error}") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    program.model.metadata_props.update(metadata)
    program.save(file)


def quantise(source: Path, destination: Path) -> None:
    """Stores every large tensor in 8 bits, with a scale for each channel. No images are needed for that.

    A transformer's layers then compute in integers too, which about halves their time. All other weights return to
    fp32 as the file loads: ONNX Runtime's convolution for such integers took 7 to 20 times as long as its usual one.

    The last layer stays as it is. A kernel head's weights nearly cancel, and rounding them cost 7 points on flowers.
    """
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(source)
    graph = model.graph
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    of_tokens = [node for node in graph.node if node.op_type == "MatMul" and ranks.get(node.input[0], 0) > 2]
    multiplied = {node.input[1] for node in of_tokens}
    linear_weights = [node.input[1] for node in graph.node if node.op_type in ("Gemm", "MatMul")]
    for tensor in list(graph.initializer):
        is_large = tensor.data_type == tensor.FLOAT and math.prod(tensor.dims) >= _FEWEST_QUANTISED_VALUES
        if is_large and len(tensor.dims) > 1 and tensor.name not in (*multiplied, *linear_weights[-1:]):
            _store_in_8_bits(graph, tensor)
    del graph.value_info[:]  # The quantiser transposes some weights, and then refuses the shapes on record.
    if not of_tokens:
        onnx.save(model, destination)
        return
    logging.disable(logging.WARNING)  # It advises, through the root logger, steps that torch's exporter has taken.
    try:
        # Without `reduce_range`, a CPU that lacks VNNI overflows, and the score would not hold there.
        names = [node.name for node in of_tokens]
        quantize_dynamic(model, destination, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_quantize=names)
    finally:
        logging.disable(logging.NOTSET)


def _store_in_8_bits(graph: "onnx.GraphProto", tensor: "onnx.TensorProto") -> None:
    """Replaces a tensor by integers, their scales, and the two nodes that restore it."""
    from onnx import helper, numpy_helper

    name, values = tensor.name, numpy_helper.to_array(tensor)
    channel_axis = next(axis for axis, size in enumerate(values.shape) if size > 1)
    other_axes = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
    scales = np.abs(values).max(axis=other_axes, keepdims=True).clip(min=1e-20) / 127
    graph.initializer.remove(tensor)
    graph.initializer.append(numpy_helper.from_array((values / scales).round().astype(np.int8), f"{name}.int8"))
    graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scales"))
    graph.node.insert(0, helper.make_node("Mul", [f"{name}.float", f"{name}.scales"], [name]))
    graph.node.insert(0, helper.make_node("Cast", [f"{name}.int8"], [f"{name}.float"], to=tensor.FLOAT))


def open_session(file: Path, threads: int = 0) -> Any:
    """With no number of `threads`, ONNX Runtime uses every core."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Images are decoded between two runs.
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
