"""Run a program compiled and eagerly, and compare all that it returns and writes.

Floats may differ by a few roundings. Where they differ by more, eager runs with noise added to
each rounded value show how far the program amplifies rounding errors, and that sets the tolerance.
"""

from __future__ import annotations

import dataclasses
import random
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind._compiler.function import Compiled
from dnnbind._compiler.passes import PASSES
from tools.random_programs.generate import generate
from tools.random_programs.program import Call, Instance, Program

Arrays = dict[str, np.ndarray]

# The error of one operation, relative to 1 + |value|. Long sums make it larger than an ulp.
ROUNDING = {"float16": 1e-3, "float32": 5e-7, "float64": 1e-14}
MARGIN = 4
PERTURBED_RUNS = 8


class MismatchError(Exception):
    """The compiled function does not do what the eager one does."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a program is compiled."""

    passes: tuple[Callable[..., Any], ...]
    description: str
    cuda_graph: bool
    fold: bool

    @classmethod
    def draw(cls, seed: int) -> Settings:
        """Return all passes, none, all but one or one alone."""
        rng = random.Random(f"settings {seed}")
        one = rng.choice(PASSES)
        options = {
            "all passes": PASSES,
            "no passes": (),
            f"all passes but {one.__name__}": tuple(each for each in PASSES if each is not one),
            f"only {one.__name__}": tuple(each for each in PASSES if each is one),
        }
        (description,) = rng.choices(list(options), [11, 1, 5, 3])
        return cls(options[description], description, rng.random() < 0.85, rng.random() < 0.7)


def _leaves(result: Any, path: str = "result") -> Iterator[tuple[str, db.Tensor]]:
    """Yield each tensor with its path, which names the containers' types too."""
    if isinstance(result, db.Tensor):
        yield path, result
    elif isinstance(result, dict | list | tuple):
        for key, each in result.items() if isinstance(result, dict) else enumerate(result):
            yield from _leaves(each, f"{path}.{type(result).__name__}[{key!r}]")
    else:
        raise MismatchError(f"{path} is a {type(result).__name__}")


def _download(arrays: dict[str, Any]) -> Arrays:
    return {name: np.array(each) for name, each in arrays.items()}


def _eager(
    program: Program,
    call: Call,
    values: Arrays,
    device: str,
    perturb: Callable[[db.Tensor], None] | None = None,
) -> Arrays:
    """Return the results of one eager call, and the blocks after it."""
    with db.options(device=device):
        instance = Instance(program, device, perturb)
        result = instance.function(*instance.arguments(call, values))
        return _download(dict(_leaves(result)) | instance.blocks)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return |a - b|: 0 for equal infinities and two NaNs, and infinite for one NaN."""
    a, b = a.astype("float64"), b.astype("float64")
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


def _rounding(values: np.ndarray) -> np.ndarray:
    magnitude = np.nan_to_num(abs(values.astype("float64")), posinf=0)
    return ROUNDING[values.dtype.name] * (1 + magnitude)


def _sensitivity(program: Program, call: Call, values: Arrays) -> dict[str, float]:
    """Return how far rounding errors move each result and block."""
    rng = np.random.default_rng(0)

    def perturb(tensor: db.Tensor) -> None:
        array = tensor.numpy()
        array += rng.uniform(-1, 1, array.shape) * _rounding(array)

    plain = _eager(program, call, values, "cpu")
    runs = [_eager(program, call, values, "cpu", perturb) for _ in range(PERTURBED_RUNS)]
    return {
        name: max(_distance(run[name], plain[name]).max(initial=0) for run in runs)
        for name in plain
    }


def _difference(actual: Arrays, expected: Arrays, sensitivity: dict[str, float]) -> str | None:
    """Describe the first difference that rounding does not explain."""
    if list(actual) != list(expected):
        return f"got {list(actual)}, expected {list(expected)}"
    for name, want in expected.items():
        got = actual[name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"{name} is {got.shape} {got.dtype}, expected {want.shape} {want.dtype}"
        if want.dtype.name in ROUNDING:
            wrong = _distance(got, want) > _rounding(want) + MARGIN * sensitivity.get(name, 0)
        else:
            wrong = got != want
        if wrong.any():
            worst = np.unravel_index(np.argmax(wrong * _distance(got, want)), want.shape)
            return (
                f"{name} differs in {wrong.sum()} of {want.size} elements; at "
                f"{list(map(int, worst))} it is {got[worst]}, expected {want[worst]} "
                f"(rounding explains {sensitivity.get(name, 0):.1e})"
            )
    return None


def _compare(program: Program, call: Call, values: Arrays, actual: Arrays, device: str) -> None:
    """Compare with the CPU, which compiles no kernels; the device's eager call settles a doubt."""
    expected = _eager(program, call, values, "cpu")
    if _difference(actual, expected, {}) is None:
        return
    sensitivity = _sensitivity(program, call, values)
    if _difference(actual, expected, sensitivity) is None:
        return
    if difference := _difference(actual, _eager(program, call, values, device), sensitivity):
        raise MismatchError(difference)


def _addresses(array: Any) -> range:
    if isinstance(array, np.ndarray):
        return range(*np.lib.array_utils.byte_bounds(array))
    reaches = [
        (n - 1) * s * array.itemsize for n, s in zip(array.shape, array.strides, strict=True)
    ]
    low, high = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    return range(array.ptr + low, array.ptr + high + array.itemsize) if array.size else range(0)


def _check_ownership(results: dict[str, db.Tensor], others: dict[str, Any], device: str) -> None:
    for name, result in results.items():
        if result.device != db.Device(device):
            raise MismatchError(f"{name} is on {result.device}")
        mine = _addresses(result)
        for other, array in others.items():
            theirs = _addresses(array)
            if max(mine.start, theirs.start) < min(mine.stop, theirs.stop):
                raise MismatchError(f"{name} shares memory with {other}")


def run(program: Program, settings: Settings, device: str, seed: int) -> None:
    """Make the program's calls, and raise `MismatchError` at the first that is wrong."""
    rng, instance = np.random.default_rng(seed), Instance(program, device)
    compiled = Compiled(
        instance.function,
        freeze=program.freeze,
        fold=settings.fold,
        cuda_graph=settings.cuda_graph,
        _passes=settings.passes,
    )
    values: Arrays = {}
    kept: dict[str, db.Tensor] = {}
    kept_values: Arrays = {}
    for number, call in enumerate(program.calls):
        changed = {
            each.name: each.draw(rng, program.block_length(each))
            for each in program.arrays
            if not (number and program.freeze and each.role == "weight")
        }
        values |= changed
        try:
            results = dict(_leaves(compiled(*instance.arguments(call, changed))))
            actual = _download(results | instance.blocks)
            _check_ownership(results, instance.blocks | kept, device)
            _compare(program, call, values, actual, device)
        except Exception as error:
            error.add_note(f"in call {number}")
            raise
        for name in list(results):
            if call.keeps:
                kept[f"call {number}'s {name}"] = results.pop(name)
                kept_values[f"call {number}'s {name}"] = actual[name]
            elif all(results[name].strides):
                results.pop(name).fill(1)  # the caller owns it, so no later call may notice
    for name, now in _download(kept).items():
        if now.tobytes() != kept_values[name].tobytes():
            raise MismatchError(f"a later call changed {name}")


def describe(seed: int) -> str:
    """Return a seed's settings and program."""
    program, settings = generate(seed), Settings.draw(seed)
    flags = f"freeze={program.freeze}, fold={settings.fold}, cuda_graph={settings.cuda_graph}"
    return f"# seed {seed}: {settings.description}, {flags}\n{program}"


def check(seed: int, device: str) -> str | None:
    """Run the program of a seed, and return a report if it fails."""
    try:
        with db.options(device=device), np.errstate(all="ignore"):
            run(generate(seed), Settings.draw(seed), device, seed)
    except MismatchError as error:
        return "".join([describe(seed), "\n", *traceback.format_exception_only(error)])
    except Exception:
        return f"{describe(seed)}\n{traceback.format_exc()}"
    return None
