"""ONNX models, compiled and run by dnnbind. This needs the extra ``onnx``."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}; dnnbind.onnx needs: pip install onnx", name="onnx"
    ) from None

from dnnbind.onnx import backend
from dnnbind.onnx._graph import ValueInfo
from dnnbind.onnx._model import Model, load
from dnnbind.onnx._session import InferenceSession

__all__ = ["InferenceSession", "Model", "ValueInfo", "backend", "load"]
