"""A convolution's candidates: dnnbind's own kernels and cuDNN's engines, in heuristic order."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

from dnnbind._backends.cuda.cudnn.engines import IDLE, epilogue_alone
from dnnbind._backends.cuda.jit.compile import WORTH_COMPILING
from dnnbind._backends.cuda.ops.conv import direct, stem
from dnnbind._backends.cuda.ops.conv.advice import advice
from dnnbind._backends.cuda.ops.conv.heuristics import OwnKernel, direct_wins, stem_wins
from dnnbind._backends.cuda.ops.conv.split import Piece, fits_cudnn, split
from dnnbind._backends.cuda.planning.candidate import Built, Candidate, OnlyCandidate
from dnnbind._backends.cuda.planning.launch_list import LaunchList
from dnnbind._backends.cuda.planning.select import Search
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.conv import ConvProblem, ImageProblem
from dnnbind.errors import NotSupportedError

#: Some of "direct" and "cudnn", the better first.
Order = tuple[str, ...]


def candidates(problem: ConvProblem, search: Search) -> Iterator[Candidate]:
    """Return the candidates. cuDNN is loaded only when the iterator gets to it, or for tuning."""
    search.report.adviser = functools.partial(advice, problem, search.policy)
    own = _own_kernels(problem, search)
    order = _order(problem, own, search)
    if search.tuner and "cudnn" in order:
        search.versions.add(search.gpu.cudnn().platform)
    if order[:1] == ("cudnn",) and not fits_cudnn(problem):
        try:
            pieces = list(split(problem))
        except NotSupportedError:
            if "direct" not in order:
                raise
        else:
            return iter([OnlyCandidate(functools.partial(_build_pieces, pieces, order, search))])
    return in_order(problem, own, order, search)


def in_order(
    problem: ConvProblem, own: list[OwnKernel], order: Order, search: Search
) -> Iterator[Candidate]:
    """Yield the candidates of the engines in `order`, for a problem that is not split."""
    if not problem.has_multiply_adds:
        yield OnlyCandidate(functools.partial(epilogue_alone, problem))
        return
    for engine in order:
        if engine == "direct":
            yield from own
        elif fits_cudnn(problem):
            yield from search.gpu.cudnn().candidates(problem, search.report)


def _own_kernels(problem: ConvProblem, search: Search) -> list[OwnKernel]:
    plain = direct.candidates(problem) if problem.has_multiply_adds else []
    stems = stem.candidates(plain[0].work[0], search.gpu.properties) if plain else []
    return [*stems, *plain] if stems and stem_wins(stems[0]) else [*plain, *stems]


def _order(problem: ConvProblem, own: list[OwnKernel], search: Search) -> Order:
    """Return the engines to try, and note why."""
    policy, report = search.policy, search.report
    if not problem.has_multiply_adds:
        return ()
    usual: Order = ("direct",)
    if isinstance(problem, ImageProblem):  # at any size, so that a crop gives the same bits
        if policy.engine == "cudnn" and not problem.is_plain:
            report.refuse("cudnn", "it takes only one float type, and a border of zeros")
            return ()
    elif not own:
        report.refuse("direct", str(direct.objection(problem)))
        return () if policy.engine == "direct" else ("cudnn",)
    else:
        usual = ("direct", "cudnn") if direct_wins(own[0], policy) else ("cudnn", "direct")
    report.note("order", f"for such a problem, engine='auto' tries {' before '.join(usual)}")
    if policy.engine not in ("auto", usual[0]) and problem.multiply_adds >= WORTH_COMPILING:
        report.note("faster", f"engine='auto', instead of {policy.engine!r}")
    return usual if policy.engine == "auto" else (policy.engine,)


def _build_pieces(pieces: list[Piece], order: Order, search: Search, _: LaunchList) -> Built:
    """Choose a candidate for each distinct piece. The pieces run in turn, on one workspace."""
    chosen = {
        problem: search.choose(
            problem, in_order(problem, _own_kernels(problem, search), order, search)
        )
        for problem in dict.fromkeys(piece.problem for piece in pieces)
    }
    parts = chosen.values()
    outline = dict.fromkeys(line for built in parts for line in built.outline)
    return Built(
        min((built.engine for built in parts), key=lambda name: name == IDLE),
        (*outline, f"split: {len(pieces)} pieces, as cuDNN cannot take it whole"),
        functools.partial(_run_pieces, [(chosen[piece.problem], piece) for piece in pieces]),
        max(built.workspace_bytes for built in parts),
        max(built.cudnn_workspace_bytes for built in parts),
        sum(built.cudnn_plans for built in parts),
    )


def _run_pieces(
    pieces: list[tuple[Built, Piece]], pointers: tuple[int, ...], stream: int, scalars: Scalars
) -> None:
    for built, piece in pieces:
        addresses = tuple(map(operator.add, pointers, piece.offsets))
        workspace = pointers[-1:] if built.workspace_bytes else ()
        built.run(addresses + workspace, stream, (1.0,) if piece.adds else scalars)
