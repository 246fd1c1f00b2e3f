"""What follows a convolution or a product: scales, shifts, residuals and activations."""

from __future__ import annotations

from tools.random_programs.activations import activate
from tools.random_programs.builder import Builder, Value


def vector(b: Builder, x: Value, shape: tuple[int, ...], **details: str) -> str:
    """Return a bias or a norm's parameter, which may be float32 for half data."""
    return b.weight(
        shape, "float32" if x.dtype == "float16" and b.chance(0.3) else x.dtype, **details
    )


def per_channel(b: Builder, x: Value, axis: int) -> str:
    """Return a parameter that varies along `axis`, or as a near miss along another."""
    axis = b.usually(axis, *range(x.ndim)) % x.ndim
    shape = (x.shape[axis], *[1] * (x.ndim - 1 - axis))
    if len(shape) > 1 and b.chance(0.3):
        return f"{b.declare('weight', shape[:1], x.dtype, numpy=b.chance(0.2))}.reshape{shape}"
    return b.weight(b.choose(shape, (1,) * axis + shape), x.dtype)


def _batch_norm(b: Builder, x: Value) -> Value:
    shape = x.shape[1:2]
    mean, var = vector(b, x, shape), vector(b, x, shape, values="positive")
    rest = b.options(0.8, scale=lambda: vector(b, x, shape), bias=lambda: vector(b, x, shape))
    return b.let(f"db.batch_norm({x}, mean={mean}, var={var}{rest}{b.choose('', ', eps=0.1')})")


def rescale(b: Builder, x: Value, axis: int) -> Value:
    """Apply a batch norm, or a scale or a shift for each channel."""
    if x.ndim > 1 and b.chance(0.55 if axis == 1 else 0.1):
        return _batch_norm(b, x)
    for symbol in b.choose("*", "+", "+", "*+", "+*", "-", "/"):
        if symbol == "/" or b.chance(0.15):
            x = b.binary(x, symbol, b.choose(0.5, 3))
        elif symbol == "-" and b.chance(0.5):
            x = b.binary(per_channel(b, x, axis), "-", x)
        else:
            x = b.binary(x, symbol, per_channel(b, x, axis))
    return x


def add_residual(b: Builder, x: Value) -> Value:
    """Add another value, perhaps in place; or as a near miss one that broadcasts."""
    larger = (2, *x.shape[1:]) if x.shape[0] == 1 else x.shape
    shape = b.usually(x.shape, (1, *x.shape[1:]), (*x.shape[:-1], 1), larger)
    other = b.like(shape, x.dtype, x)
    if shape == x.shape and b.chance(0.25):
        target, source = b.choose((x, other), (other, x))
        if b.is_writable(target):
            return b.write(target, f"{target} += {source}")
    return b.binary(x, b.usually("+", "-", "*"), other)


def epilogue(b: Builder, x: Value, axis: int) -> Value:
    """Rescale, add a residual and activate: each perhaps, and seldom in another order."""
    steps = [(0.6, lambda b, x: rescale(b, x, axis)), (0.4, add_residual), (0.6, activate)]
    for probability, step in b.usually(steps, steps[::-1], b.rng.sample(steps, 3)):
        if b.chance(probability):
            x = step(b, x)
    return x
