"""Writes the directory of one version in ONNX format: a file per signature, and the contract."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tf2onnx
from tf2onnx.handler import tf_op

from keras_nodules import zoo
from keras_nodules.errors import InputError
from keras_nodules.serving import contract
from keras_nodules.storage import write_json
from keras_nodules.tasks.base import DEFAULT_SIGNATURE

OPSET = 18


def write_onnx_model(model: zoo.Model, card: zoo.Card, directory: Path, model_name: str) -> None:
    """Writes the default signature as model.onnx, any other as NAME.onnx, and contract.json.

    Args:
        model: Any model that `zoo.load` accepts.
        card: Its card.
        directory: The directory to create.
        model_name: The name of the export.

    Raises:
        InputError: The model has an operation that ONNX lacks.
    """
    directory.mkdir()
    with contract.open_portable_signatures(model, card) as signatures:
        metadata = contract.build_contract(card, signatures, model_name)
        for name, function in signatures.items():
            graph, _ = tf2onnx.convert.from_function(function, function.input_signature, opset=OPSET)
            try:  # tf2onnx only logs an operation that it cannot convert, and leaves it in the graph.
                onnx.checker.check_model(graph)
            except onnx.checker.ValidationError as error:
                raise InputError(model_name, "it cannot be converted to ONNX", str(error).partition("\n")[0]) from error
            filename = "model.onnx" if name == DEFAULT_SIGNATURE else f"{name}.onnx"
            onnx.save(graph, directory / filename)
            metadata["signatures"][name]["file"] = filename
    write_json(directory / "contract.json", metadata)


@tf_op("ReverseV2")
class _Reverse:
    """Converts `tf.reverse` to a slice with step -1. tf2onnx's own handler requires constant axes."""

    @classmethod
    def version_18(cls, ctx: Any, node: Any, **_: Any) -> None:
        values, axes = node.input
        axes = ctx.make_node("Cast", [axes], {"to": onnx.TensorProto.INT64}).output[0]
        shape = ctx.make_node("Shape", [axes]).output[0]
        steps, ends = (
            ctx.make_node("ConstantOfShape", [shape], {"value": onnx.numpy_helper.from_array(np.array([value]))})
            for value in (-1, np.iinfo(np.int64).min)
        )
        node.type = "Slice"  # The starts are -1, like the steps.
        ctx.replace_inputs(node, [values, steps.output[0], ends.output[0], axes, steps.output[0]])
