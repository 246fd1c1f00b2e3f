"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.table import Own, Precision, operator

_Direction = Literal["forward", "reverse", "bidirectional"]
_Names = tuple[str, ...] | None
_Numbers = tuple[float, ...]

_PLAIN = ("relu", "sigmoid", "softplus", "tanh")
#: With dnnbind's name, and the default of their alpha.
_WITH_ALPHA = {"leakyrelu": ("leaky_relu", 0.01), "elu": ("elu", 1.0)}


def _activations(names: _Names, alphas: _Numbers, count: int) -> list[tuple[Any, ...]]:
    """Return the activations of each direction, with ``None`` for one that dnnbind lacks."""
    rest, found = iter(alphas), list[Any]()
    for name in map(str.lower, names or ()):
        own, alpha = _WITH_ALPHA.get(name, (None, 0))
        found.append((own, next(rest, alpha)) if own else name if name in _PLAIN else None)
    return [tuple(found[i : i + count]) for i in range(0, len(found), count)]


def _checker(count: int) -> Callable[[Mapping[str, Any]], str | None]:
    def check(given: Mapping[str, Any]) -> str | None:
        names = given.get("activations")
        directions = set(_activations(names, given.get("activation_alpha", ()), count))
        is_honoured = len(directions) <= 1 and all(len(d) == count and all(d) for d in directions)
        return None if is_honoured else f"activations={names}"

    return check


def _gates(x: Tensor, order: Sequence[int]) -> Any:
    """Return weights or biases with their gates in dnnbind's order."""
    gates = db.split(x, sizes=[x.shape[1] // len(order)] * len(order), axis=1)
    return db.concat([gates[i] for i in order], 1) if len(order) > 1 else x


def _biases(bias: Tensor | None, order: Sequence[int]) -> list[Any]:
    """Return those of the input and of the state."""
    if bias is None:
        return []
    return [_gates(each, order) for each in db.split(bias, sizes=[bias.shape[1] // 2] * 2, axis=1)]


def _run(
    layer: Callable[..., Any],
    order: Sequence[int],
    arrays: tuple[Tensor, Tensor, Tensor],
    states: Mapping[str, Tensor | None],
    layout: int,
    hidden_size: int | None,
    activations: list[tuple[Any, ...]],
    **keywords: Any,
) -> Any:
    def swapped(x: Tensor) -> Tensor:
        return x.permute(1, 0, 2) if layout else x

    x, w, r = arrays
    if hidden_size not in (None, r.shape[-1]):
        raise ValueError(f"hidden_size is {hidden_size}, but R has shape {r.shape}")
    keywords |= {name: swapped(each) for name, each in states.items() if each is not None}
    keywords["activations"] = activations[0] if activations else None
    y, *last = layer(swapped(x), _gates(w, order), _gates(r, order), **keywords)
    if (lengths := keywords["lengths"]) is not None:  # as in ONNX Runtime, an empty one gives zeros
        last = [db.where(lengths[:, None] > 0, each, 0) for each in last]
    y = y.reshape(*y.shape[:2], len(r), r.shape[-1])
    return y.permute((1, 0, 2, 3) if layout else (0, 2, 1, 3)), *map(swapped, last)


@operator("LSTM", outputs=3, precision=Precision.HALF, check=_checker(3))
def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Own | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: _Direction,
    activations: _Names = None,
    activation_alpha: _Numbers = (),
    activation_beta: _Numbers = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> Any:
    order = 0, 2, 3, 1  # ONNX has i, o, f, c
    return _run(
        db.lstm,
        order,
        (x, w, r),
        {"h": h, "c": c},
        layout,
        hidden_size,
        _activations(activations, activation_alpha, 3),
        bias=None if bias is None else db.add(*_biases(bias, order)),
        peepholes=None if peepholes is None else _gates(peepholes, (0, 2, 1)),
        lengths=lengths,
        direction=direction,
        clip=clip,
    )


@operator("GRU", outputs=2, precision=Precision.HALF, check=_checker(2))
def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Own | None = None,
    h: Tensor | None = None,
    *,
    direction: _Direction,
    linear_before_reset: int,
    activations: _Names = None,
    activation_alpha: _Numbers = (),
    activation_beta: _Numbers = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> Any:
    order = 1, 0, 2  # ONNX has z, r, h
    return _run(
        db.gru,
        order,
        (x, w, r),
        {"h": h},
        layout,
        hidden_size,
        _activations(activations, activation_alpha, 2),
        **dict(zip(("bias", "recurrent_bias"), _biases(bias, order), strict=False)),
        reset_after=bool(linear_before_reset),
        lengths=lengths,
        direction=direction,
        clip=clip,
    )


@operator("RNN", outputs=2, precision=Precision.HALF, check=_checker(1))
def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Own | None = None,
    h: Tensor | None = None,
    *,
    direction: _Direction,
    activations: _Names = None,
    activation_alpha: _Numbers = (),
    activation_beta: _Numbers = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> Any:
    return _run(
        db.rnn,
        (0,),
        (x, w, r),
        {"h": h},
        layout,
        hidden_size,
        _activations(activations, activation_alpha, 1),
        bias=None if bias is None else db.add(*_biases(bias, (0,))),
        lengths=lengths,
        direction=direction,
        clip=clip,
    )
