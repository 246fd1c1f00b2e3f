"""ONNX's standard back-end interface, which ``onnx.backend.test.BackendTest`` takes.

A device is ONNX's ``"CPU"``, ``"CUDA"`` or ``"CUDA:1"``; without one it is dnnbind's default.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import dnnbind as db
from dnnbind.onnx._model import Model, load
from dnnbind.onnx._operators.table import NEWEST_OPSET

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = base.namedtupledict("Outputs", [each.name for each in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take a list of arrays, a dict of them, or one; and return NumPy arrays."""
        if isinstance(inputs, Mapping):
            results = self._model(**inputs)
        else:
            results = self._model(*inputs if isinstance(inputs, Sequence) else [inputs])
        return self._outputs(*map(np.asarray, results))


def prepare(model: Any, device: str | None = None, **kwargs: Any) -> base.BackendRep:
    """Return an object whose ``run(inputs)`` gives the outputs. It takes `load`'s `dtype` too."""
    return _Prepared(load(model, device=device and device.lower(), dtype=kwargs.get("dtype")))


def run_model(model: Any, inputs: Any, device: str | None = None, **kwargs: Any) -> tuple[Any, ...]:
    """Prepare a model and run it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str | None = None,
    outputs_info: Any = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node, as the opset `opset_version` defines it, or else the newest."""
    names = [name for name in node.input if name]
    feed = dict(inputs if isinstance(inputs, Mapping) else zip(names, inputs, strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in zip(feed, map(np.asarray, feed.values()), strict=True)
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    version = kwargs.get("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
    graph = helper.make_graph([node], "node", declared, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)])
    return run_model(model, feed, device, **kwargs)


def supports_device(device: str) -> bool:
    """Tell whether this machine has a device."""
    kind, _, index = device.lower().partition(":")
    return kind == "cpu" or f"{kind}:{index or 0}" in map(str, db.devices())


def is_compatible(model: Any, device: str | None = None, **kwargs: Any) -> bool:
    """Tell whether a model loads, and the device is there."""
    try:
        load(model, device="cpu")
    except db.NotSupportedError:
        return False
    return device is None or supports_device(device)
