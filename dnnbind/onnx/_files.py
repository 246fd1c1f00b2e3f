"""Reading a model, and the tensors that it stores."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from dnnbind.onnx._values import DTYPES, Array

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the file that it stands for; fetch that with git lfs pull"
# Protobuf's own limit.
_MAX_BYTES = 2**31 - 1


class ModelFile:
    """A parsed model, and where it came from. The proto is never changed."""

    def __init__(self, source: Any) -> None:
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.name = str(self.path or "the model")
        if isinstance(source, onnx.ModelProto):
            self.proto = source
        elif self.path:
            self._check_size(self.path.stat().st_size)
            self.proto = self._parsed(self.path.read_bytes())
        elif isinstance(source, bytes | bytearray | memoryview):
            self.proto = self._parsed(bytes(source))
        else:
            raise TypeError(
                f"source must be a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
            )
        if not (self.proto.graph.output and self.proto.opset_import):
            missing = "opset" if self.proto.graph.output else "graph with outputs"
            raise self.error(f"has no {missing}: it is cut short, or is not an ONNX model")

    def error(self, cause: str) -> ValueError:
        """Return the error for a fault of the file."""
        return ValueError(f"{self.name} {cause}")

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        """Return the values of a stored tensor, whose element type is one of `DTYPES`."""
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = self.array(tensor.values), self.array(tensor.indices)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            (dense.reshape(-1) if places.ndim == 1 else dense)[(*np.atleast_2d(places.T),)] = values
            return dense
        if external_data_helper.uses_external_data(tensor):
            return self._external(tensor)
        try:
            return numpy_helper.to_array(tensor)
        except ValueError as error:
            raise self.error(f"has a damaged tensor {tensor.name!r}: {error}") from None

    def _check_size(self, nbytes: int) -> None:
        if nbytes > _MAX_BYTES:
            raise self.error("is over ONNX's limit of 2 GiB; save its weights as external data")

    def _parsed(self, data: bytes) -> onnx.ModelProto:
        if not data:
            raise self.error("is empty")
        if data.startswith(_LFS_POINTER):
            raise self.error(_LFS_ADVICE)
        try:
            return onnx.load_model_from_string(data)
        except DecodeError as error:
            raise self.error(
                f"is cut short, damaged, nested too deeply, or not an ONNX model ({error})"
            ) from None

    def _external(self, tensor: onnx.TensorProto) -> Array:
        info, dtype = external_data_helper.ExternalDataInfo(tensor), DTYPES[tensor.data_type]
        nbytes, offset = math.prod(tensor.dims) * dtype.itemsize, info.offset or 0
        stored = f"keeps {tensor.name!r} as external data in {info.location!r}, which"
        if self.path is None:
            raise self.error(f"{stored} can be found only if the model is loaded from its path")
        path = (self.path.parent / info.location).resolve()
        # In a model hub's cache, both files are links into one other folder.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if not any(map(path.is_relative_to, folders)):
            raise self.error(f"{stored} is outside the model's folder")
        if not path.is_file():
            raise self.error(f"{stored} is missing")
        if info.length not in (None, nbytes):
            raise self.error(f"{stored} is said to hold {info.length} bytes of it, not {nbytes}")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise self.error(f"{stored} {_LFS_ADVICE}")
            if (size := path.stat().st_size) < offset + nbytes:
                raise self.error(f"{stored} is cut short: {size} bytes, not {offset + nbytes}")
            file.seek(offset)
            return np.frombuffer(file.read(nbytes), dtype).reshape(tuple(tensor.dims))
