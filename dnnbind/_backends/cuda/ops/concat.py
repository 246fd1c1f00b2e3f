"""Concatenation: a batched copy of the small inputs, and a copy of its own for each large one.

There may be thousands of inputs, with other lengths at every call. So planning takes a few passes
over them, and builds no spec per input.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from dnnbind._backends.cuda.jit.launch import PARAMETER_FIELDS, KernelLaunch, template
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList
from dnnbind._core.problems.rearrange import ConcatProblem
from dnnbind._core.spec import Spec

# One round of 16-byte loads by a block.
_TILE_BYTES = 16 << 10
# From this size on a launch costs little beside the copy. Below it, positions fit 32 bits.
_LARGE_BYTES = 32 << 20
# An input in another memory order gains from the tiled transpose much earlier.
_LARGE_TRANSPOSED_BYTES = 1 << 20


class _IndexSpace(NamedTuple):
    """The axes of concat.cu: a contiguous one, then at least one that is strided."""

    #: That of an input of length 1.
    shape: list[int]
    #: For each strided axis, the problem's axis whose strides it takes.
    strided: list[int]
    #: The position in `shape` of the axis that the inputs' lengths multiply.
    joined: int


def concat(launches: LaunchList, problem: ConcatProblem) -> None:
    """Copy each input to its place in the result."""
    inputs, result = problem.inputs, problem.result
    blocks = [-(-spec.nbytes // _TILE_BYTES) for spec in inputs]
    for slot, spec in enumerate(inputs):
        if spec.nbytes >= _LARGE_TRANSPOSED_BYTES and (
            spec.nbytes >= _LARGE_BYTES or _is_transposed(spec, result)
        ):
            _, target, offset = problem.piece(slot)
            launches.copy(BufferSlice(len(inputs), target, offset), BufferSlice(slot, spec))
            blocks[slot] = 0
    if any(blocks):
        _add_batches(launches, problem, blocks)


def _is_transposed(spec: Spec, result: Spec) -> bool:
    """Tell whether an input's innermost axis is not innermost in its part of the result."""
    reads, writes = ([axis for axis in s.order if spec.shape[axis] > 1] for s in (spec, result))
    return reads[-1] != writes[-1]


def _add_batches(launches: LaunchList, problem: ConcatProblem, blocks: Sequence[int]) -> None:
    """Append the launches of concat.cu, which give each input so many `blocks`."""
    inputs, result = problem.inputs, problem.result
    shape, strided, joined = _index_space(problem, set(itertools.compress(inputs, blocks)))
    header = [result.dtype.itemsize, joined, result.strides[problem.axis], *shape]
    header += [result.strides[axis] for axis in strided]
    # An input takes an address and an entry. The output's address and a closing entry are extra.
    entry = 2 + len(strided)
    capacity = (PARAMETER_FIELDS - len(header)) // (1 + entry) - 1
    kernel = launches.compiler(
        "ops/concat.cu", template("concat", len(strided), capacity, _TILE_BYTES)
    )

    first_blocks = list(itertools.accumulate(blocks, initial=0))
    closing = [problem.starts[-1], first_blocks[-1], *[0] * len(strided)]
    table = closing * (len(inputs) + capacity)
    table[0 : entry * len(first_blocks) : entry] = problem.starts
    table[1 : entry * len(first_blocks) : entry] = first_blocks
    for field, axis in enumerate(strided, 2):
        table[field : entry * len(inputs) : entry] = [spec.strides[axis] for spec in inputs]

    for first in range(0, len(inputs), capacity):
        slots = range(first, min(first + capacity, len(inputs)))
        if grid := first_blocks[slots.stop] - first_blocks[first]:
            sizes = header + table[entry * first : entry * (first + capacity + 1)]
            unused_addresses = f"{8 * (capacity - len(slots))}x"
            launch = KernelLaunch(kernel, grid, sizes, scalars=unused_addresses)
            launches.add_on_operands(launch, [len(inputs), *slots])


def _index_space(problem: ConcatProblem, inputs: set[Spec]) -> _IndexSpace:
    """Collapse the axes, in the result's memory order, as far as it and all `inputs` allow."""
    result, shape, joined = problem.result, [1], -1
    strided: list[int] = []

    def continues_last_axis(axis: int) -> bool:
        if joined == len(strided):  # the joined axis has another size in each input
            return False
        specs, size = [spec for spec in (result, *inputs) if spec.shape[axis] > 1], shape[-1]
        if not strided:
            return {spec.strides[axis] for spec in specs} <= {size}
        return all(spec.strides[axis] == spec.strides[strided[-1]] * size for spec in specs)

    for axis in reversed(result.order):
        if result.shape[axis] == 1 and axis != problem.axis:
            continue
        if not continues_last_axis(axis):
            shape.append(1)
            strided.append(axis)
        if axis == problem.axis:
            joined = len(strided)
        else:
            shape[-1] *= result.shape[axis]
    if not strided:  # an axis of size 1 lets contiguous inputs share the kernel for rows
        return _IndexSpace([*shape, 1], [problem.axis], joined)
    return _IndexSpace(shape, strided, joined)
