"""Recurrent layers, for inference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dnnbind._core.arguments import choice, flag, real
from dnnbind._core.elementwise.activations import Activation, as_activation
from dnnbind._core.problems.recurrent import DIRECTIONS, GATES, RecurrentProblem
from dnnbind._core.spec import check_size, packed_spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import BIAS, FLOAT, INDEX, DTypeRule, Operation
from dnnbind._ops.checks import result_spec

_ACTIVATIONS = {"lstm": ("sigmoid", "tanh", "tanh"), "gru": ("sigmoid", "tanh"), "rnn": ("tanh",)}


def lstm(
    x: Any,
    w: Any,
    r: Any,
    *,
    bias: Any = None,
    h: Any = None,
    c: Any = None,
    lengths: Any = None,
    direction: str = "forward",
    peepholes: Any = None,
    activations: Sequence[Activation] | None = None,
    clip: float | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return an LSTM layer's ``(y, h, c)``: the output of each step, and the last state.

    `y` is (T, B, D * H), in the memory order of `x`. Half types are computed in float32, and the
    state stays in float32 from step to step.

    Args:
        x: (T, B, I); float16, bfloat16, float32 or float64.
        w: (D, 4 * H, I), with the gates in PyTorch's order: i, f, g, o.
        r: (D, 4 * H, H), which multiplies the hidden state.
        bias: (D, 4 * H); the sum of PyTorch's two. It may be float32 for half data.
        h: (D, B, H), the first hidden state. By default zeros.
        c: (D, B, H), the first cell state. By default zeros.
        lengths: (B,), of any integer dtype, and clamped to 0 to T. A step beyond a sample's length
            gives zeros in `y`, and keeps the state.
        direction: ``"forward"``, ``"reverse"``, or ``"bidirectional"``, for which D is 2, not 1.
        peepholes: (D, 3 * H), for the gates i, f and o. The first two multiply the old cell state,
            and the third the new one.
        activations: Three that `activation` takes: for the gates i, f and o, for g, and for the
            cell state. By default ``("sigmoid", "tanh", "tanh")``.
        clip: Bounds each gate's input to ``[-clip, clip]``. The cell state is not bounded.
        out: A tuple of writable arrays, to be filled and returned instead of new `Tensor`s.
        stream: Where the work is queued.

    >>> y, h, c = db.lstm(db.zeros((5, 2, 3)), db.zeros((1, 32, 3)), db.zeros((1, 32, 8)))
    >>> y.shape, h.shape, c.shape
    ((5, 2, 8), (1, 2, 8), (1, 2, 8))
    """
    arrays = x, w, r, bias, h, c, lengths, peepholes
    arguments = _arguments("lstm", direction, activations)
    return dispatch(_LSTM, arrays, arguments, (_bound(clip),), out, stream)


def gru(
    x: Any,
    w: Any,
    r: Any,
    *,
    bias: Any = None,
    recurrent_bias: Any = None,
    h: Any = None,
    lengths: Any = None,
    direction: str = "forward",
    reset_after: bool = True,
    activations: Sequence[Activation] | None = None,
    clip: float | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return a GRU layer's ``(y, h)``: the output of each step, and the last state.

    The arguments are those of `lstm`, with three gates in PyTorch's order: r, z, n. `bias` is added
    to the product with `w`, and `recurrent_bias` to that with `r`; both are (D, 3 * H). With
    `reset_after` the reset gate multiplies that second sum, as in PyTorch. Without, it multiplies
    `h` before the product. `activations` are for r and z, and for n; by default
    ``("sigmoid", "tanh")``.

    >>> x, w, r = db.zeros((2, 1, 1)), db.zeros((1, 3, 1)), db.zeros((1, 3, 1))
    >>> db.gru(x, w, r, h=[[[8.0]]])[0].tolist()
    [[[4.0]], [[2.0]]]
    """
    arrays = x, w, r, bias, recurrent_bias, h, lengths
    arguments = _arguments("gru", direction, activations, not flag("reset_after", reset_after))
    return dispatch(_GRU, arrays, arguments, (_bound(clip),), out, stream)


def rnn(
    x: Any,
    w: Any,
    r: Any,
    *,
    bias: Any = None,
    h: Any = None,
    lengths: Any = None,
    direction: str = "forward",
    activations: Sequence[Activation] | None = None,
    clip: float | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``(y, h)`` for the steps ``h = activation(x[t] @ w.T + h @ r.T + bias)``.

    The arguments are those of `lstm`, with one gate. `activations` is ``("tanh",)`` by default.

    >>> y, h = db.rnn([[[1.0]], [[2.0]]], [[[1.0]]], [[[10.0]]], activations=("relu",))
    >>> y.tolist(), h.tolist()
    ([[[1.0]], [[12.0]]], [[[12.0]]])
    """
    arguments = _arguments("rnn", direction, activations)
    return dispatch(_RNN, (x, w, r, bias, h, lengths), arguments, (_bound(clip),), out, stream)


def _arguments(
    cell: str, direction: Any, activations: Any, resets_first: bool = False
) -> tuple[str, tuple[Activation, ...], bool]:
    usual = _ACTIVATIONS[cell]
    direction = choice("direction", direction, DIRECTIONS)
    if activations is None:
        return direction, usual, resets_first
    is_sequence = isinstance(activations, tuple | list)
    if not is_sequence or len(activations) != len(usual):
        raise (ValueError if is_sequence else TypeError)(
            f"activations must be a tuple of {len(usual)} for {cell}, such as {usual}, "
            f"not {activations!r}"
        )
    checked = (as_activation("each entry of activations", each) for each in activations)
    return direction, tuple(checked), resets_first


def _bound(clip: Any) -> float:
    if not (bound := math.inf if clip is None else real("clip", clip)) > 0:
        raise ValueError(f"clip must be above 0, or None, not {clip}")
    return bound


def _describe(
    cell: str,
    given: dict[str, Any],
    direction: str,
    activations: tuple[Activation, ...],
    resets_first: bool,
) -> RecurrentProblem:
    x, rows = given["x"], f"{GATES[cell]} * H".removeprefix("1 * ")
    axes = {"x": "(T, B, I)", "w": f"(D, {rows}, I)", "r": f"(D, {rows}, H)"}
    for name, form in axes.items():
        if len(shape := given[name].shape) != 3:
            remedy = f"; for one {'sample' if name == 'x' else 'direction'}, add an axis of size 1"
            raise ValueError(
                f"{name} must be {form}, not of shape {shape}{remedy * (len(shape) == 2)}"
            )
    (steps, batch, inputs), units = x.shape, given["r"].shape[2]
    passes = len(DIRECTIONS[direction])
    gates, state = (passes, GATES[cell] * units), (passes, batch, units)
    wanted = {
        "r": ((*gates, units), axes["r"]),
        "w": ((*gates, inputs), axes["w"]),
        **dict.fromkeys(("bias", "recurrent_bias"), (gates, f"(D, {rows})")),
        **dict.fromkeys(("h", "c"), (state, "(D, B, H)")),
        "lengths": ((batch,), "(B,)"),
        "peepholes": ((passes, 3 * units), "(D, 3 * H)"),
    }
    for name, (shape, form) in wanted.items():
        if (spec := given.get(name)) and spec.shape != shape:
            raise ValueError(
                f"{name} has shape {spec.shape}, but must have {form}, which is {shape} for x of "
                f"shape {x.shape}, {units} hidden units and direction={direction!r}"
            )
    check_size("a result of shape", state, x.dtype)
    last = packed_spec(state, x.dtype, x.device)
    operands: dict[str, Any] = dict.fromkeys(wanted) | given
    return RecurrentProblem(
        **operands,
        y=result_spec((steps, batch, passes * units), x),
        last_h=last,
        last_c=last if cell == "lstm" else None,
        cell=cell,
        direction=direction,
        activations=activations,
        resets_first=resets_first,
    )


def _operation(cell: str, **optional: DTypeRule) -> Operation:
    """Return a cell's schema. Its operands must be in the order of the problem's fields."""
    operands = {"x": FLOAT, "w": FLOAT, "r": FLOAT} | optional

    def describe(*values: Any) -> RecurrentProblem:
        return _describe(cell, dict(zip(operands, values, strict=False)), *values[len(operands) :])

    return Operation(cell, describe, operands, optional=tuple(optional), scalars={"clip": float})


_LSTM = _operation("lstm", bias=BIAS, h=FLOAT, c=FLOAT, lengths=INDEX, peepholes=FLOAT)
_GRU = _operation("gru", bias=BIAS, recurrent_bias=BIAS, h=FLOAT, lengths=INDEX)
_RNN = _operation("rnn", bias=BIAS, h=FLOAT, lengths=INDEX)
