"""ONNX Runtime's `InferenceSession`, so that changing the import is the whole port."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from dnnbind.onnx._files import ModelFile
from dnnbind.onnx._graph import ValueInfo
from dnnbind.onnx._model import Model
from dnnbind.onnx._values import Array, type_name


class NodeArg(NamedTuple):
    """An input or an output. Its `type` is such as ``"tensor(float)"``."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    """What a file says about itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model with ONNX Runtime's interface: NumPy arrays in and out.

    `sess_options`, `providers`, `provider_options` and ONNX Runtime's other keywords are accepted
    and ignored. `device`, `dtype` and `cuda_graph` are those of `load`.
    """

    def __init__(
        self,
        source: Any = None,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        path_or_bytes: Any = None,
        device: Any = None,
        dtype: Any = None,
        cuda_graph: bool = True,
        **ignored: Any,
    ) -> None:
        file = ModelFile(path_or_bytes if source is None else source)
        self._model = Model(file, device=device, dtype=dtype, cuda_graph=cuda_graph)
        proto = file.proto
        self._metadata = ModelMetadata(
            proto.producer_name,
            proto.graph.name,
            proto.graph.doc_string,
            proto.domain,
            proto.doc_string,
            proto.model_version,
            {each.key: each.value for each in proto.metadata_props},
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """Return the named outputs, or else all, as row-major NumPy arrays."""
        names = [each.name for each in self._model.outputs]
        if unknown := [name for name in output_names or () if name not in names]:
            raise ValueError(f"the model has no output {unknown[0]!r}; its outputs are {names}")
        results = dict(zip(names, self._model(**input_feed), strict=True))
        return [np.asarray(results[name].contiguous()) for name in output_names or names]

    def get_inputs(self) -> list[NodeArg]:
        """Return the inputs, without the weights."""
        return list(map(_node_arg, self._model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        """Return the outputs."""
        return list(map(_node_arg, self._model.outputs))

    def get_modelmeta(self) -> ModelMetadata:
        """Return the file's description and its custom metadata."""
        return self._metadata

    def get_providers(self) -> list[str]:
        """Return ONNX Runtime's name for the device, which programs test to place their data."""
        return ["CUDAExecutionProvider"] * (self._model.device != "cpu") + ["CPUExecutionProvider"]


def _node_arg(info: ValueInfo) -> NodeArg:
    code = 0 if info.dtype is None else helper.np_dtype_to_tensor_dtype(info.dtype)
    return NodeArg(info.name, f"tensor({type_name(code)})", list(info.shape or ()))
