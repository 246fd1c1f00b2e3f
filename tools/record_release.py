"""Record what a release promises to keep: its public surface, and files that users store with it.

Run it with the release importable, and commit the new folder under tests/data/releases.
"""

from __future__ import annotations

import argparse
import enum
import importlib
import inspect
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np

import dnnbind as db

MODULES = (
    "dnnbind",
    "dnnbind.bindings",
    "dnnbind.bindings.cublas",
    "dnnbind.bindings.cublaslt",
    "dnnbind.bindings.cuda",
    "dnnbind.bindings.cudnn",
    "dnnbind.bindings.curand",
    "dnnbind.boxes",
    "dnnbind.errors",
    "dnnbind.image",
    "dnnbind.integrations.cupy",
    "dnnbind.integrations.torch",
    "dnnbind.ndimage",
    "dnnbind.onnx",
)
#: Only a function makes these, so their constructors are not public.
MADE_ELSEWHERE = (
    "dnnbind.Compiled",
    "dnnbind.Graph",
    "dnnbind.Plan",
    "dnnbind.bindings.cuda.Memory",
    "dnnbind.bindings.cudnn.EngineConfig",
    "dnnbind.bindings.cudnn.GraphTensor",
    "dnnbind.bindings.cudnn.Plan",
    "dnnbind.onnx.Model",
)
_PRIVATE_DUNDERS = ("__init__", "__new__", "__init_subclass__", "__post_init__", "__reduce__")


def public_names() -> dict[str, Any]:
    """Return every public object by its full name."""
    modules = map(importlib.import_module, MODULES)
    return {
        f"{m.__name__}.{name}": getattr(m, name)
        for m in modules
        for name in (*m.__all__, *getattr(m, "_LIKE_BUILTINS", ()))
    }


def surface() -> dict[str, list[str]]:
    """Return each public name with its parameters, members or bases."""
    entries: dict[str, list[str]] = {}
    for name, thing in public_names().items():
        if not inspect.isclass(thing):
            entries[name] = _parameters(thing) if callable(thing) else []
        elif issubclass(thing, enum.Enum):
            entries |= {f"{name}.{each.name}": [repr(each.value)] for each in thing}
        elif issubclass(thing, Exception):
            entries |= {f"{name} is a {base.__name__}": [] for base in thing.__mro__[:-1]}
        else:
            entries[name] = [] if name in MADE_ELSEWHERE else _parameters(thing)
            entries |= {f"{name}.{member}": value for member, value in _members(thing).items()}
    return entries | {name: [] for name in _raw_names()}


def _raw_names() -> list[str]:
    """Return the full names in the raw modules. Their values and types are NVIDIA's to keep."""
    modules = [thing for name, thing in public_names().items() if name.endswith(".raw")]
    prefixes = "cu", "CU", "libraryPropertyType", "MAJOR_VERSION", "MINOR_VERSION", "PATCH_LEVEL"
    return [
        f"{m.__name__}.{name}" for m in modules for name in vars(m) if name.startswith(prefixes)
    ]


def _members(kind: type) -> dict[str, list[str]]:
    members = {}
    for base in (each for each in kind.__mro__ if each.__module__.startswith("dnnbind")):
        for name in vars(base):
            member = getattr(kind, name, None)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            is_protocol = name.endswith("__") and (is_method or isinstance(member, property))
            if not name.startswith("_") or (is_protocol and name not in _PRIVATE_DUNDERS):
                members[name] = _parameters(member) if is_method else []
    return dict(sorted(members.items()))


def _parameters(function: Any) -> list[str]:
    return [
        f"{each.kind.name.lower()} {each.replace(annotation=each.empty)}"
        for each in inspect.signature(function).parameters.values()
    ]


def sample_values(dtype: Any) -> np.ndarray[Any, Any]:
    """Return the (N, C, H, W) values that the stored tensors and dumps hold."""
    return (np.arange(48).reshape(2, 3, 2, 4) * 2.5 % 101).astype(dtype)


def stored_objects() -> dict[str, Any]:
    """Return one of each kind of object that can be pickled."""
    tensors = {
        f"Tensor {dtype}": db.asarray(sample_values(db.empty(0, dtype=dtype).dtype))
        for dtype in ("bool", "uint8", "int64", "float16", "bfloat16", "float32", "float64")
    }
    image = db.Mat.wrap(sample_values("uint8")[0].transpose(1, 2, 0).copy())
    # A converted model is PyTorch's own pickle, apart from the names of these classes.
    layers = importlib.import_module("dnnbind.integrations.torch._modules")._LAYERS
    return {
        **tensors,
        **{f"torch {layer.__name__}": layer for layer in layers},
        "Compiled": db.compile(db.sqrt),
        "ValueInfo": db.onnx.ValueInfo("x", ("batch", 3, None), np.dtype("float16")),
        "Tensor NHWC": tensors["Tensor float32"].to(layout="NHWC"),
        "Mat": image,
        "Mat roi": image.roi(0, 2, 1, 2),
        "Conv2dParam": db.Conv2dParam(1, 2, 3, 4, 5, 6),
        "Device": db.Device("cuda:1"),
        "Layout": db.Layout.NHWC,
        "TensorSpec": db.TensorSpec((1, 2, 3), "float16", "NHWC"),
        "MemoryInfo": type(db.memory_info())(1, 2),
        "CudnnError": db.CudnnError("no", 2000, "CUDNN_STATUS_BAD_PARAM", "f", "a.py:1"),
        "AlgorithmTiming": db.bindings.cudnn.AlgorithmTiming(
            db.bindings.cudnn.ForwardAlgorithm(1), 0.5, 8
        ),
    }


def record(folder: Path) -> None:
    """Write the surface, the pickles and the text dumps."""
    folder.mkdir(parents=True)
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in surface().items())
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    # A function or a class is pickled as the name of the module that defines it.
    references = {name: thing for name, thing in public_names().items() if callable(thing)}
    (folder / "references.pickle").write_bytes(pickle.dumps(references, protocol=4))
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored_objects(), protocol=4))
    for dtype in ("uint8", "float16", "float32"):
        db.save_text(folder / f"{dtype}.txt", sample_values(dtype))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, named after the release")
    with db.options(device="cpu"):
        record(parser.parse_args().folder)
