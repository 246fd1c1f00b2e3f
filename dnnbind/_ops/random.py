"""Random numbers, and the rules for seeds."""

from __future__ import annotations

from typing import Any

import numpy as np

from dnnbind._core.arguments import Shape, integer, integers
from dnnbind._core.device import Device, DeviceLike, naming_devices
from dnnbind._core.dtypes import FLOATS, DType, as_dtype
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.random import RandomProblem
from dnnbind._core.spec import Spec, check_size, packed_spec
from dnnbind._dispatch.operands import TensorSpec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import INDEX, Operation
from dnnbind._runtime.devices import resolve_device
from dnnbind._tensor.literals import is_literal
from dnnbind._tensor.tensor import as_operand


def random_uniform(
    shape: Shape | int,
    *,
    seed: Any,
    dtype: Any = "float32",
    device: DeviceLike | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return numbers that are uniform in [0, 1).

    An element depends only on `seed` and its row-major position: not on shape, strides or device.
    Another dtype gives the same number, rounded towards zero.

    Args:
        shape: The result's.
        seed: As for `dropout`: an integer, or an array of one, which is read when the work runs.
            Different seeds give independent numbers, and so do different functions.
        dtype: float16, bfloat16, float32 or float64.
        device: By default that of `seed` or `out`, or else `default_device`.
        out: Any writable array, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.random_uniform(2, seed=0, dtype="float16").tolist()
    [0.712890625, 0.465576171875]
    """
    seed, scalars = bind_seed(seed)
    home = _home(device, seed=seed, out=out)
    arguments = integers("shape", shape, 0), as_dtype(dtype), home, False
    return dispatch(_UNIFORM, (seed,), arguments, scalars, out, stream, home=home)


def random_normal(
    shape: Shape | int,
    *,
    seed: Any,
    dtype: Any = "float32",
    device: DeviceLike | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return standard normal numbers, by the rules of `random_uniform`.

    They are finite. Devices and dtypes give the same numbers up to rounding errors.

    >>> [round(x, 3) for x in db.random_normal(2, seed=0).tolist()]
    [-0.428, -2.28]
    """
    seed, scalars = bind_seed(seed)
    home = _home(device, seed=seed, out=out)
    arguments = integers("shape", shape, 0), as_dtype(dtype), home, True
    return dispatch(_NORMAL, (seed,), arguments, scalars, out, stream, home=home)


def bind_seed(seed: Any) -> tuple[Any, Scalars]:
    """Return a seed as an operand and no scalar, or as no operand and a uint64 scalar."""
    if seed is None or np.isscalar(seed) or is_literal(seed):
        return None, (integer("seed", seed, -(2**63), 2**64 - 1) % 2**64,)
    return seed, ()


def check_seed(seed: Spec | None) -> None:
    """Raise unless an array that is a seed holds one 64-bit integer."""
    if seed and seed.dtype.name not in ("int64", "uint64"):
        raise TypeError(
            f"seed is {seed.dtype}, not int64; convert it with asarray(seed, dtype='int64')"
        )
    if seed and seed.size != 1:
        raise ValueError(f"seed must hold one integer, but has shape {seed.shape}")


def _home(device: DeviceLike | None, **arrays: Any) -> Device:
    """Return where the work runs. There may be no operand to tell `describe`."""
    home = None if device is None else Device(device)
    for name, array in arrays.items():
        if array is None or is_literal(array) or isinstance(array, TensorSpec):
            continue
        own = as_operand(array).view.spec.device
        if own and device is not None and own != Device(device):
            error = ValueError(f"{name} is on {own}, but device is {device}; leave device out")
            raise naming_devices(error, own, Device(device))
        home = home or own
    return resolve_device(home)


def _describe(
    seed: Spec | None, shape: Shape, dtype: DType, device: Device, is_normal: bool
) -> RandomProblem:
    check_seed(seed)
    if dtype.name not in FLOATS:
        raise TypeError(f"dtype must be one of {', '.join(FLOATS)}, not {dtype}")
    check_size("shape", shape, dtype)
    return RandomProblem(seed, packed_spec(shape, dtype, device), is_normal)


_UNIFORM, _NORMAL = (
    Operation(name, _describe, {"seed": INDEX}, optional=("seed",), scalars={"seed": int})
    for name in ("random_uniform", "random_normal")
)
