"""`load`, and the `Model` that it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind.onnx._files import ModelFile
from dnnbind.onnx._flatten import flatten, true_inputs
from dnnbind.onnx._graph import ValueInfo, value_info
from dnnbind.onnx._program import Program, Settings
from dnnbind.onnx._values import MIXED, DType


def load(source: Any, *, device: Any = None, dtype: Any = None, cuda_graph: bool = True) -> Model:
    """Return a model, ready to be called. It is compiled at the first call with each size.

    Args:
        source: A path, bytes, or an ``onnx.ModelProto``. External data needs a path.
        device: Where it runs; by default `dnnbind.default_device`.
        dtype: ``"float16"`` or ``"bfloat16"`` runs the layers in that type. Inputs and outputs stay
            as declared, and norms, softmax and sums are computed in float32.
        cuda_graph: As for `dnnbind.compile`.

    Raises:
        NotSupportedError: The model uses operators, attributes or types that dnnbind lacks. The
            error lists them all.
        ValueError: The file or its external data is empty, cut short, missing or not valid.

    >>> import onnx.parser
    >>> text = '<opset_import: ["": 17]> f (float[N] x) => (float[N] y) { y = Relu(x) }'
    >>> model = db.onnx.load(onnx.parser.parse_model(text))
    >>> model([-1.0, 2.0])[0].tolist()
    [0.0, 2.0]
    """
    return Model(source, device=device, dtype=dtype, cuda_graph=cuda_graph)


class Model:
    """A loaded model. Made by `load`. Any thread may call it, on any stream.

    Attributes:
        inputs: A `ValueInfo` for each input.
        outputs: A `ValueInfo` for each output.
        device: Where it runs.
    """

    def __init__(
        self, source: Any, *, device: Any = None, dtype: Any = None, cuda_graph: bool = True
    ) -> None:
        half = _half_type(dtype)
        self.device = db.default_device() if device is None else db.Device(device)
        db.empty(0, device=self.device)  # which fails now if there is no such device
        file = source if isinstance(source, ModelFile) else ModelFile(source)
        graph, constants = flatten(file)
        self.inputs = tuple(map(value_info, true_inputs(file.proto.graph)))
        self.outputs = tuple(graph.declared)
        self._name = file.name
        listed = {each.name for each in file.proto.graph.input}
        self._stored = sorted(listed - {each.name for each in self.inputs})
        self._program = Program(graph, Settings(constants, half, cuda_graph))

    def __call__(self, /, *arrays: Any, **named: Any) -> tuple[db.Tensor, ...]:
        """Return the outputs as new tensors, for any arrays, by position or by name.

        A call also takes `stream`, unless an input has that name.
        """
        with db.options(**self._options(named)):
            return self._program(*self._tensors(arrays, named))

    def explain(self, /, *arrays: Any, **named: Any) -> str:
        """Return the table of `dnnbind.Compiled.explain`, for each compiled part of the model."""
        with db.options(**self._options(named)):
            return self._program.explain(*self._tensors(arrays, named))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, each)) for each in (self.inputs, self.outputs))
        return f"<Model on {self.device}, from {inputs or 'nothing'} to {outputs}>"

    def _options(self, named: dict[str, Any]) -> dict[str, Any]:
        """Take `stream` out of a call's keywords."""
        is_option = "stream" in named and all(each.name != "stream" for each in self.inputs)
        stream = named.pop("stream") if is_option else None
        return {"device": self.device} | ({} if stream is None else {"stream": stream})

    def _tensors(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[db.Tensor]:
        if named or len(arrays) != len(self.inputs):
            arrays = self._by_position(arrays, named)
        return list(map(self._tensor, self.inputs, arrays))

    def _by_position(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = [each.name for each in self.inputs]
        given, rest = names[: len(arrays)], names[len(arrays) :]
        faults = [f"got {len(arrays)} arrays"] * (len(arrays) > len(names))
        faults += [f"has no input {name!r}" for name in named if name not in names + self._stored]
        faults += [f"stores {name!r}, which is fixed" for name in named if name in self._stored]
        faults += [f"got {name!r} twice" for name in named if name in given]
        faults += [f"did not get {name!r}" for name in rest if name not in named]
        if faults:
            expected = "; ".join(map(str, self.inputs)) or "nothing"
            raise ValueError(f"{self._name} {' and '.join(faults)}. It expects {expected}")
        return [*arrays, *(named[name] for name in rest)]

    def _tensor(self, info: ValueInfo, array: Any) -> db.Tensor:
        """Python's numbers and lists take the declared dtype. An array must have it."""
        if isinstance(array, list | tuple | int | float) and not isinstance(array, np.generic):
            array = _literal(array, info)
        tensor = db.asarray(array, device=self.device)
        if info.dtype is not None and tensor.dtype != info.dtype:
            raise TypeError(f"{self._name} expects {info}, but got {tensor.dtype}")
        if info.shape is not None and not _has_shape(tensor.shape, info.shape):
            raise ValueError(f"{self._name} expects {info}, but got shape {tensor.shape}")
        return tensor


def _half_type(dtype: Any) -> DType | None:
    if dtype is None:
        return None
    chosen = next((each for each in MIXED if each == dtype), None)
    if chosen is None:
        raise ValueError(f"dtype must be 'float16', 'bfloat16', 'float32' or None, not {dtype!r}")
    return chosen


def _has_shape(shape: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(n == m or type(m) is not int for n, m in pairs)


def _literal(numbers: Any, info: ValueInfo) -> Any:
    array = np.asarray(numbers)
    is_rounded = array.dtype.kind == "f" and info.dtype is not None and info.dtype.kind in "biu"
    return array if is_rounded and array.size else np.asarray(array.tolist(), info.dtype)
