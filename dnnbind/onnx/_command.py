"""``python -m dnnbind run``."""

from __future__ import annotations

import argparse
import statistics
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind.onnx._graph import ValueInfo
from dnnbind.onnx._model import Model, load
from dnnbind.onnx._values import Array, Shape

# After the first call, and the one that captures the graph: at most so many, for about so long.
_CALLS, _SECONDS = 20, 1.0


def run(arguments: argparse.Namespace) -> None:
    """Run a model, and print its outputs' shapes and its times."""
    given = {name: _read(Path(file)) for name, file in _pairs(arguments.inputs, "FILE.npy").items()}
    shapes = {name: _shape(text) for name, text in _pairs(arguments.shape, "1x3x224x224").items()}
    options = {"device": arguments.device, "dtype": arguments.dtype}
    model, to_load = _timed(lambda: load(arguments.model, **options))
    feed = _filled(model, given, shapes)
    for name, array in feed.items():
        print(f"input {name}: {array.dtype} {array.shape}{'' if name in given else ', random'}")
    tensors = {name: db.asarray(array, device=model.device) for name, array in feed.items()}

    def call() -> Any:
        results = model(**tensors)
        db.synchronize(model.device)
        return results

    results, first = _timed(call)
    outputs = {info.name: y.numpy() for info, y in zip(model.outputs, results, strict=True)}
    for name, array in outputs.items():
        print(f"output {name}: {array.dtype} {array.shape}")
    if arguments.output:
        _save(arguments.output, outputs)
    later = [_timed(call)[1]]
    while len(later) < _CALLS and sum(later) < _SECONDS:
        later.append(_timed(call)[1])
    print(f"load: {to_load:.2f} s\nfirst run, with compiling: {first:.2f} s")
    print(f"later runs: {statistics.median(later) * 1e3:.3f} ms on {model.device}")
    if arguments.explain:
        print(f"\n{model.explain(**tensors)}")


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _pairs(texts: Sequence[str], example: str) -> dict[str, str]:
    if wrong := [text for text in texts if "=" not in text]:
        raise ValueError(f"{wrong[0]!r} is not of the form NAME={example}")
    return dict(text.split("=", 1) for text in texts)


def _shape(text: str) -> Shape:
    sizes = text.split("x") if text else []
    if not all(size.isdecimal() for size in sizes):
        raise ValueError(f"{text!r} is not a shape such as 1x3x224x224")
    return tuple(map(int, sizes))


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except ValueError as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from None


def _save(path: Path, outputs: Mapping[str, Array]) -> None:
    """`numpy.savez` takes some names for its keywords, and loses the dtypes that NumPy lacks."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, y in outputs.items():
            is_numpys = y.dtype.type.__module__ == "numpy"
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, y if is_numpys else y.astype("float32"))


def _filled(
    model: Model, given: Mapping[str, Array], shapes: Mapping[str, Shape]
) -> dict[str, Array]:
    """Add random inputs. A named size is as in the other inputs, and any other open size is 1."""
    declared = {each.name: each for each in model.inputs}
    shapes = {**shapes, **{name: array.shape for name, array in given.items()}}
    if unknown := shapes.keys() - declared.keys():
        expected = "; ".join(map(str, model.inputs))
        raise ValueError(f"the model has no input {min(unknown)!r}. It expects {expected}")
    named = {
        label: size
        for name, shape in shapes.items()
        for label, size in zip(declared[name].shape or (), shape, strict=False)
        if isinstance(label, str)
    }
    rng, feed = np.random.default_rng(0), {}
    for name, info in declared.items():
        own = tuple(n if isinstance(n, int) else named.get(n or "", 1) for n in info.shape or ())
        feed[name] = given[name] if name in given else _random(rng, shapes.get(name, own), info)
    return feed


def _random(rng: np.random.Generator, shape: Shape, info: ValueInfo) -> Array:
    """Integers may be indices, masks or lengths. So they are 0 or 1, and the first is 1."""
    if info.dtype is None or info.dtype.kind not in "biu":
        return np.asarray(rng.random(shape), info.dtype or "float32")
    values = np.asarray(rng.integers(0, 2, shape), info.dtype)
    values.flat[:1] = 1
    return values
