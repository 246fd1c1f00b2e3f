"""A dense layer's operands as matrices, repacked where they cannot be used as they lie."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from dnnbind._backends.cuda.planning.candidate import Built
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList
from dnnbind._core.elementwise.activations import Activation, activate
from dnnbind._core.elementwise.expression import inputs_for
from dnnbind._core.layout import reshaped_strides
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, packed_spec

#: Where a problem's operands lie, by name.
Operands = Mapping[str, BufferSlice]


class Staging(NamedTuple):
    """Each is a matrix with contiguous rows, but for a `w` that is `transposable`."""

    x: BufferSlice
    w: BufferSlice
    bias: BufferSlice | None
    residual: BufferSlice | None
    y: BufferSlice

    @classmethod
    def of(
        cls, launches: LaunchList, given: Operands, *, aligned: bool, transposable: bool = False
    ) -> Staging:
        """Append the copies of the inputs. With `aligned`, every row starts at 16 bytes."""
        staged = {
            name: as_matrix(launches, name, each, aligned=aligned, transposable=transposable)
            for name, each in given.items()
            if name != "gate"
        }
        optional = staged.get("bias"), staged.get("residual")
        return cls(staged["x"], staged["w"], *optional, staged["result"])

    def finish(
        self, launches: LaunchList, given: Operands, engine: str, left: Activation | None
    ) -> Built:
        """Append any activation that is `left`, and the copy of a staged result."""
        y = result = given["result"]
        if self.y.slot != result.slot:
            y = self.y.seen_as(packed_spec(result.spec.shape, result.spec.dtype, None))
        if left:
            launches.elementwise(activate(left, *inputs_for(y.spec)), [y], result)
        else:
            launches.copy(result, y)
        launches.engine = engine
        return Built.counted(launches)


def as_matrix(
    launches: LaunchList,
    name: str,
    given: BufferSlice,
    *,
    aligned: bool,
    transposable: bool = False,
) -> BufferSlice:
    """Return the operand of that name as `Staging` has it, and append any copy of an input."""
    matrix = as_rows(given.spec, aligned or name == "bias")
    if name == "w" and transposable and not matrix:
        columns = as_rows(given.spec.transposed(), aligned)
        matrix = columns and columns.transposed()
    if matrix:
        return given.seen_as(matrix)
    room = launches.scratch(packed_spec(given.spec.shape, given.spec.dtype, None))
    if name != "result":
        launches.copy(room, given)
    return room.seen_as(_packed_rows(given.spec))


def row_matrix(spec: Spec) -> Spec:
    """Return the spec that `as_matrix` gives an operand that is neither aligned nor transposed."""
    return as_rows(spec, aligned=False) or _packed_rows(spec)


def _packed_rows(spec: Spec) -> Spec:
    shape = math.prod(spec.shape[:-1]), spec.shape[-1]
    return packed_spec(shape, spec.dtype, None).restrided(shape, (shape[1], 1))


def as_rows(spec: Spec, aligned: bool) -> Spec | None:
    """Merge the leading axes, if that gives contiguous rows that do not overlap."""
    shape = rows, length = math.prod(spec.shape[:-1]), spec.shape[-1]
    if not (strides := reshaped_strides(spec.shape, spec.strides, shape)):
        return None
    pitch = strides[0] if rows > 1 else length
    misalignment = spec.alignment | (rows > 1) * pitch * spec.dtype.itemsize
    if (length > 1 and strides[1] != 1) or pitch < length:
        return None
    return None if aligned and misalignment % FULL_ALIGNMENT else spec.restrided(shape, (pitch, 1))
