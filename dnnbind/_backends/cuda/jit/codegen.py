"""From an expression tree to a CUDA C++ functor, which any kernel can take as a template argument.

>>> from dnnbind._core.elementwise.expression import apply
>>> x, factor = Input(0, np.dtype("float32")), Scalar(0, np.dtype("float32"))
>>> print(functor(apply("relu", apply("multiply", x, factor)), inputs=1).source)
... # doctest: +ELLIPSIS
struct relu_... {
  static constexpr int SCALARS = 1;
  template <class X0> __device__ static auto apply(const uint64* scalars, X0 x0) {
    const float32 v1 = scalar<float32>(scalars[0]);
    const float32 v2 = wrapping(x0) * wrapping(v1);
    const float32 v3 = v2 < 0 ? float32(0) : v2;
    return v3;
  }
};
"""

from __future__ import annotations

import functools
import hashlib
from typing import NamedTuple

from dnnbind._core.elementwise.expression import (
    Apply,
    Constant,
    Convert,
    Expression,
    Input,
    Scalar,
    evaluation_order,
)
from dnnbind._core.elementwise.table import TABLE

# Each scalar takes 8 bytes of a kernel's parameter. These are the `struct` formats by dtype kind.
_FORMATS = {"f": "d", "i": "q", "u": "Q", "b": "Q"}


class Functor(NamedTuple):
    """A struct whose ``apply`` takes the scalars' bits, and then the widened inputs."""

    #: Equal names mean equal sources.
    name: str
    source: str
    #: The `struct` format of the scalars, up to the last one that the functor reads.
    scalars: str


@functools.lru_cache(256)
def functor(root: Expression, inputs: int) -> Functor:
    """Return the functor that evaluates each distinct node of a tree once."""
    names: dict[Expression, str] = {}
    statements, formats = [], {}
    for number, node in enumerate(evaluation_order(root)):
        if isinstance(node, Input):
            names[node] = f"x{node.position}"
            continue
        if isinstance(node, Scalar):
            formats[node.position] = _FORMATS[node.dtype.kind]
        statements.append(f"    const {node.dtype} v{number} = {_value(node, names)};\n")
        names[node] = f"v{number}"
    scalars = "".join(formats.get(i, "d") for i in range(max(formats, default=-1) + 1))
    types = ", ".join(f"class X{i}" for i in range(inputs))
    parameters = "".join(f", X{i} x{i}" for i in range(inputs))
    body = (
        f"  static constexpr int SCALARS = {len(scalars)};\n"
        f"  {f'template <{types}> ' if inputs else ''}"
        f"__device__ static auto apply(const uint64* scalars{parameters}) {{\n"
        f"{''.join(statements)}    return {names[root]};\n  }}\n"
    )
    title = root.name if isinstance(root, Apply) else type(root).__name__.lower()
    name = f"{title}_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
    return Functor(name, f"struct {name} {{\n{body}}};", scalars)


def _value(node: Scalar | Constant | Convert | Apply, names: dict[Expression, str]) -> str:
    match node:
        case Scalar(position, dtype):
            return f"scalar<{dtype}>(scalars[{position}])"
        case Constant(value, dtype):
            return f"{dtype}({value})"
        case Convert(argument, dtype):
            return f"convert<{dtype}>({names[argument]})"
    return TABLE[node.name].cuda.format(*map(names.get, node.arguments), T=node.arguments[-1].dtype)
