"""Planning a convolution in pieces, where cuDNN cannot take it whole or within the workspace."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable

from dnnbind._backends.cuda.cudnn.engines import IDLE
from dnnbind._backends.cuda.ops.conv.split import (
    Piece,
    fits_cudnn,
    largest_tensor,
    partial_gradient,
    split,
)
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._backends.cuda.planning.select import Search
from dnnbind._core.dtypes import UINT8, accumulator_dtype
from dnnbind._core.elementwise.expression import Scalar, apply, inputs_for
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.spec import BLOCK_ALIGNMENT, Spec, aligned, packed_spec

# A piece with a tensor of this size still fills the GPU.
_MIN_PIECE_BYTES = 16 << 20
# Engines that convert the layout and pad the channels need up to this many times a tensor's bytes.
_MAX_WORKSPACE_FACTOR = 32


def pieces_for(problem: ConvProblem, search: Search) -> list[Piece]:
    """Return the pieces in which cuDNN's first choice can take a problem, or none to take it whole.

    An engine that needs no workspace can be ten times slower than the first choice in pieces.
    """
    sm = search.gpu.properties.capability
    pieces = required = [] if fits_cudnn(problem, sm) else list(split(problem, sm))
    enough = search.policy.workspace_limit // _MAX_WORKSPACE_FACTOR
    if largest_tensor(problem) < max(2 * _MIN_PIECE_BYTES, enough):
        return required
    while True:
        limit = _piece_limit(problem, search) if pieces else search.policy.workspace_limit
        parts = {piece.problem for piece in pieces} or {problem}
        needed = max(_first_choices_workspace(part, search) for part in parts)
        if needed <= limit:
            return pieces
        wanted_bytes = max(map(largest_tensor, parts)) * limit // needed
        finer = list(split(problem, sm, wanted_bytes)) if wanted_bytes >= _MIN_PIECE_BYTES else []
        if len(finer) <= max(len(pieces), 1):
            return required
        pieces = finer


def build_pieces(
    problem: ConvProblem,
    pieces: list[Piece],
    candidates: Callable[[ConvProblem], Iterable[Candidate]],
    search: Search,
    launches: LaunchList,
) -> Built:
    """Choose a candidate for each distinct piece. The pieces run in turn, on one workspace."""
    within = copy.copy(search)
    within.policy = dataclasses.replace(
        search.policy, workspace_limit=_piece_limit(problem, search)
    )
    distinct = dict.fromkeys(piece.problem for piece in pieces)
    chosen = {part: within.choose(part, candidates(part)) for part in distinct}
    parts = chosen.values()
    nbytes = max(built.workspace_bytes for built in parts)
    workspace = launches.scratch(packed_spec((nbytes,), UINT8, None))
    *inputs, result = operand_slices(*problem.operands.values())

    def add(piece: Piece, target: BufferSlice) -> None:
        built, whole = chosen[piece.problem], (*inputs, target)
        slices = (
            each._replace(offset=each.offset + offset)
            for each, offset in zip(whole, piece.offsets, strict=True)
        )
        launches.add(built.run, *slices, *[workspace] * bool(built.workspace_bytes))

    if problem.direction is Direction.FILTER:
        partial, total = map(launches.scratch, _gradient_buffers(problem))
        old, new = inputs_for(total.spec, partial.spec)
        launches.clear(total)
        for piece in pieces:
            add(piece, partial)
            launches.elementwise(apply("add", old, new), [total, partial], total)
        store_gradient(launches, problem, total, result)
    else:
        for piece in pieces:
            add(piece, result)
    outline = dict.fromkeys(line for built in parts for line in built.outline)
    return Built(
        min((built.engine for built in parts), key=lambda name: name == IDLE),
        (*outline, f"split: {len(pieces)} pieces, to fit cuDNN and workspace_limit"),
        launches.bind(),
        launches.workspace_bytes,
        len(launches) + sum(built.launches - 1 for built in parts),
        max(built.cudnn_workspace_bytes for built in parts),
        sum(built.cudnn_plans for built in parts),
    )


def store_gradient(
    launches: LaunchList, problem: ConvProblem, sums: BufferSlice, result: BufferSlice
) -> None:
    """Append ``result = sums + beta * result``, for sums that are not yet rounded."""
    if not problem.has_beta:
        launches.copy(result, sums)
        return
    old, new = inputs_for(result.spec, sums.spec)
    value = apply("add", apply("multiply", Scalar(0, sums.spec.dtype), old), new)
    launches.elementwise(value, [result, sums], result)


def _gradient_buffers(problem: ConvProblem) -> tuple[Spec, ...]:
    """Return what a piece of wgrad writes, and the unrounded sum of the pieces so far."""
    if problem.direction is not Direction.FILTER:
        return ()
    partial = partial_gradient(problem)
    return partial, partial.packed(partial.device, accumulator_dtype(partial.dtype))


def _piece_limit(problem: ConvProblem, search: Search) -> int:
    """Return the workspace that is left for the pieces' engines."""
    taken = sum(aligned(spec.nbytes) for spec in _gradient_buffers(problem))
    left = max(search.policy.workspace_limit - taken, 0)
    return left - left % BLOCK_ALIGNMENT


def _first_choices_workspace(problem: ConvProblem, search: Search) -> int:
    if not problem.has_multiply_adds:
        return 0
    unlimited = Search(search.gpu, dataclasses.replace(search.policy, workspace_limit=sys.maxsize))
    offered = search.gpu.cudnn().candidates(problem, unlimited.report)
    return unlimited.choose(problem, offered).workspace_bytes
