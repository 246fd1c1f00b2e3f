"""Recurrent layers as a plain loop."""

import itertools

import numpy as np
import torch

import dnnbind as db
from tests.helpers.support import ACTIVATIONS, as_float64

GATES = {db.lstm: 4, db.gru: 3, db.rnn: 1}
USUAL = {db.lstm: ("sigmoid", "tanh", "tanh"), db.gru: ("sigmoid", "tanh"), db.rnn: ("tanh",)}


def looped(operation, arrays, direction="forward", reset_after=True, activations=None, clip=np.inf):
    """Return the results by ONNX's equations, for one sample and one step at a time."""
    given = {name: torch.from_numpy(as_float64(array)) for name, array in arrays.items()}
    x, lengths = given.pop("x"), given.pop("lengths", None)
    (steps, batch, _), (passes, rows, units) = x.shape, given["r"].shape
    functions = [ACTIVATIONS[each] for each in activations or USUAL[operation]]
    y, last = x.new_zeros(steps, batch, passes, units), x.new_zeros(2, passes, batch, units)

    def gate(position, sums):
        return functions[position](sums.clamp(-clip, clip))

    def split(values):
        return values.reshape(GATES[operation], units, *values.shape[1:])

    for d, b in itertools.product(range(passes), range(batch)):
        own, zeros = {name: array[d] for name, array in given.items()}, x.new_zeros(rows)
        h, c = (own[name][b] if name in own else zeros[:units] for name in "hc")
        r, rb = split(own["r"]), split(own.get("recurrent_bias", zeros))
        p = own.get("peepholes", x.new_zeros(3 * units)).reshape(3, units)
        times = range(steps if lengths is None else int(lengths[b].clamp(0, steps)))
        for t in reversed(times) if d or direction == "reverse" else times:
            inputs = split(own["w"] @ x[t, b] + own.get("bias", zeros))
            sums = inputs + r @ h + rb
            if operation is db.lstm:
                c = gate(0, sums[1] + p[1] * c) * c + gate(0, sums[0] + p[0] * c) * gate(1, sums[2])
                h = gate(0, sums[3] + p[2] * c) * functions[2](c)
            elif operation is db.gru:
                reset, update = gate(0, sums[:2])
                old = reset * (r[2] @ h + rb[2]) if reset_after else r[2] @ (reset * h) + rb[2]
                h = (1 - update) * gate(1, inputs[2] + old) + update * h
            else:
                h = gate(0, sums[0])
            y[t, b, d] = h
        last[0, d, b], last[1, d, b] = h, c
    return y.flatten(2), *last[: 1 + (operation is db.lstm)]
