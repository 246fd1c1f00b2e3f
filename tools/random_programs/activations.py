"""Activations: by name, written out in arithmetic, and near misses of those."""

from __future__ import annotations

import math

from tools.random_programs.builder import Builder, Value

ACTIVATIONS = (
    *["relu"] * 6,
    *("relu6", "silu", "silu", "gelu", "gelu", "gelu_tanh", "sigmoid", "tanh", "hardswish"),
    ("leaky_relu", 0.2),
)


def activation_name(b: Builder) -> str:
    """Return the text of an activation's name."""
    return repr(b.choose(*ACTIVATIONS))


def _product(b: Builder, *factors: object) -> Value:
    """Multiply two values and a number, in any order."""
    first, second, third = b.rng.sample(factors, 3)
    return b.binary(b.binary(first, "*", second), "*", third)


def same(b: Builder, x: Value) -> Value:
    """Return `x`, or as a near miss another value of its shape."""
    return b.like(x.shape, x.dtype, x) if b.chance(0.07) else x


def _gelu(b: Builder, x: Value) -> Value:
    symbol, factor = b.choose(("/", math.sqrt(2)), ("*", math.sqrt(0.5)))
    erf = b.let(f"db.erf({b.binary(x, symbol, b.usually(factor, 0.7, 1.5))})")
    return _product(b, same(b, x), b.binary(erf, "+", b.usually(1, 1.5)), b.usually(0.5, 0.25))


def _gelu_tanh(b: Builder, x: Value) -> Value:
    cube = b.let(b.choose(f"{x} ** 3", f"db.power({x}, 3.0)", f"{x} * {x} * {x}"))
    inner = b.binary(x, "+", b.binary(cube, "*", b.usually(0.044715, 0.05)))
    tanh = b.let(f"db.activation({b.binary(inner, '*', math.sqrt(2 / math.pi))}, 'tanh')")
    return _product(b, same(b, x), b.binary(tanh, "+", 1), b.usually(0.5, 0.25))


def _silu(b: Builder, x: Value) -> Value:
    if b.chance(0.2):
        return b.let(f"{x} / (1 + db.exp(-{x}))")
    gate = b.let(f"db.activation({x}, {b.usually('sigmoid', 'tanh')!r})")
    return b.binary(same(b, x), "*", gate)


def _hardswish(b: Builder, x: Value) -> Value:
    if b.chance(0.4):
        return b.binary(same(b, x), "*", b.let(f"db.activation({x}, 'hardsigmoid')"))
    if b.chance(0.3):
        line = b.binary(b.binary(x, "*", b.usually(1 / 6, 0.2)), "+", 0.5)
        return b.binary(same(b, x), "*", b.let(f"db.clip({line}, 0, 1)"))
    moved = b.binary(x, "+", b.usually(3, 2))
    gate = b.let(
        b.choose(f"db.clip({moved}, 0, {b.usually(6, 4)})", f"db.activation({moved}, 'relu6')")
    )
    if b.chance(0.5):
        return b.binary(b.binary(same(b, x), "*", gate), "/", b.usually(6, 5))
    return b.binary(same(b, x), "*", b.binary(gate, "/", 6))


def _relu(b: Builder, x: Value) -> Value:
    low = b.usually(0, 0.25, -1)
    forms = (
        f"db.maximum({x}, {low})",
        f"db.maximum({low}, {x})",
        f"db.clip({x}, {low})",
        f"db.clip({x}, {low}, {b.usually(6, 1)})",
    )
    return b.let(b.usually(b.choose(*forms), f"db.minimum({x}, 0)"), exact=True)


def decomposed_activation(b: Builder, x: Value | None = None) -> Value:
    """Write out an activation in arithmetic."""
    return b.choose(_gelu, _gelu, _gelu_tanh, _silu, _hardswish, _relu, _relu)(b, x or b.floats())


def activate(b: Builder, x: Value) -> Value:
    """Apply an activation: by name, in place, or written out."""
    if b.chance(0.3):
        return decomposed_activation(b, x)
    if b.chance(0.15) and b.is_writable(x):
        return b.write(x, f"db.activation({x}, {activation_name(b)}, out={x})")
    return b.let(f"db.activation({x}, {activation_name(b)})")
