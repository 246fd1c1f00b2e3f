"""Recurrent layers, a step at a time on NumPy's BLAS."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dnnbind._backends.cpu.elementwise import activated
from dnnbind._core.dtypes import Array, convert, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.recurrent import DIRECTIONS, RecurrentProblem
from dnnbind._core.view import View

#: The hidden state, and an LSTM's cell state. Each is (B, H).
_State = tuple[Array, ...]
# The operands whose first axis is the direction.
_DIRECTED = ("w", "r", "bias", "recurrent_bias", "h", "c", "peepholes")


def recurrent(problem: RecurrentProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Carry the state in float32 or float64, and round only what is stored."""
    given = {name: view.numpy() for name, view in zip(problem.operands, views, strict=True)}
    (steps, batch, inputs), (_, rows, units) = problem.x.shape, problem.r.shape
    x = widen(given["x"]).reshape(steps * batch, inputs)
    lengths = convert(given.get("lengths", np.full(batch, steps)), np.dtype("int64"))[:, None]
    zeros, names = np.zeros((batch, units), x.dtype), "hc" if problem.last_c else "h"
    for i, is_reversed in enumerate(DIRECTIONS[problem.direction]):
        own = {name: widen(given[name][i]) for name in _DIRECTED if name in given}
        projected = (x @ own["w"].T).reshape(steps, batch, rows)
        projected += own.get("bias", 0)
        step = getattr(_Cells(problem, own, scalars[0]), problem.cell)
        state = tuple(own.get(name, zeros) for name in names)
        for t in range(steps)[:: -1 if is_reversed else 1]:
            new, is_within = step(projected[t], *state), t < lengths
            given["y"][t, :, i * units : (i + 1) * units] = np.where(is_within, new[0], zeros)
            state = tuple(np.where(is_within, *pair) for pair in zip(new, state, strict=True))
        for name, last in zip(names, state, strict=True):
            given[f"last_{name}"][i] = last


class _Cells:
    """One direction's step for each kind of cell. It takes ``x[t] @ w.T + bias`` and the state."""

    def __init__(self, problem: RecurrentProblem, own: Mapping[str, Array], clip: float) -> None:
        self._problem, self._clip = problem, clip
        self._r = np.ascontiguousarray(own["r"]).T
        self._bias = own.get("recurrent_bias", np.zeros_like(self._r[0]))
        self._peepholes = np.split(own["peepholes"], 3) if problem.peepholes else None

    def lstm(self, projected: Array, h: Array, c: Array) -> _State:
        i, f, g, o = np.split(projected + h @ self._r, 4, axis=1)
        if self._peepholes:
            i, f = i + self._peepholes[0] * c, f + self._peepholes[1] * c
        c = self._gate(0, f) * c + self._gate(0, i) * self._gate(1, g)
        if self._peepholes:
            o = o + self._peepholes[2] * c
        return self._gate(0, o) * activated(self._problem.activations[2], c), c

    def gru(self, projected: Array, h: Array) -> _State:
        gates, new = slice(2 * h.shape[1]), slice(2 * h.shape[1], None)
        sums = projected[:, gates] + self._product(h, gates)
        reset, update = np.split(self._gate(0, sums), 2, axis=1)
        if self._problem.resets_first:
            recalled = self._product(reset * h, new)
        else:
            recalled = reset * self._product(h, new)
        return ((1 - update) * self._gate(1, projected[:, new] + recalled) + update * h,)

    def rnn(self, projected: Array, h: Array) -> _State:
        return (self._gate(0, projected + h @ self._r),)

    def _product(self, h: Array, columns: slice) -> Array:
        sums: Array = h @ self._r[:, columns] + self._bias[columns]
        return sums

    def _gate(self, position: int, sums: Array) -> Array:
        """Return the activation at that position, of the bounded sums."""
        bounded = sums if self._clip == math.inf else sums.clip(-self._clip, self._clip)
        return activated(self._problem.activations[position], bounded)
