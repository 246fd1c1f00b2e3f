"""A convolution's candidates: dnnbind's own kernels and cuDNN's engines, in heuristic order."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from dnnbind._backends.cuda.cudnn.engines import epilogue_alone
from dnnbind._backends.cuda.jit.compile import WORTH_COMPILING
from dnnbind._backends.cuda.ops.conv import direct
from dnnbind._backends.cuda.ops.conv.advice import advice
from dnnbind._backends.cuda.ops.conv.costs import OwnKernel
from dnnbind._backends.cuda.ops.conv.heuristics import (
    direct_wins,
    implicit_gemm_wins,
    implicit_gemms,
    own_kernels,
)
from dnnbind._backends.cuda.ops.conv.implicit_gemm import ENGINE as IMPLICIT_GEMM
from dnnbind._backends.cuda.ops.conv.pieces import build_pieces, pieces_for
from dnnbind._backends.cuda.ops.conv.split import fits_cudnn
from dnnbind._backends.cuda.planning.candidate import Candidate, OnlyCandidate
from dnnbind._backends.cuda.planning.select import Search
from dnnbind._core.problems.conv import ConvProblem, ImageProblem
from dnnbind.errors import NotSupportedError

#: Some of "direct", `IMPLICIT_GEMM` and "cudnn", the better first.
Order = tuple[str, ...]


def candidates(problem: ConvProblem, search: Search) -> Iterator[Candidate]:
    """Return the candidates. cuDNN is loaded only when the iterator gets to it, or for tuning."""
    search.report.adviser = functools.partial(advice, problem, search.policy)
    own = own_kernels(problem, search.gpu.properties)
    order = _order(problem, own, search)
    if search.tuner and "cudnn" in order:
        search.versions.add(search.gpu.cudnn().platform)
    if order[:1] == ("cudnn",):
        try:
            pieces = pieces_for(problem, search)
        except NotSupportedError:
            if not order[1:]:
                raise
            pieces = []
        if pieces:

            def of_piece(part: ConvProblem) -> Iterator[Candidate]:
                return in_order(part, own_kernels(part, search.gpu.properties), order, search)

            build = functools.partial(build_pieces, problem, pieces, of_piece, search)
            return iter([OnlyCandidate(build)])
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
        elif engine == IMPLICIT_GEMM:
            yield from implicit_gemms(problem, search)
        elif fits_cudnn(problem, search.gpu.properties.capability):
            yield from search.gpu.cudnn().candidates(problem, search.report)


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
    else:
        usual = _usual_order(problem, own, search)
    if usual == ("cudnn",):
        return () if policy.engine == "direct" else usual
    report.note("order", f"for such a problem, engine='auto' tries {' before '.join(usual)}")
    if policy.engine == "auto":
        return usual
    allowed = ("cudnn",) if policy.engine == "cudnn" else ("direct", IMPLICIT_GEMM)
    order = tuple(engine for engine in allowed if engine in usual or engine == "cudnn")
    if order[0] != usual[0] and problem.multiply_adds >= WORTH_COMPILING:
        report.note("faster", f"engine='auto', instead of {policy.engine!r}")
    return order


def _usual_order(problem: ConvProblem, own: list[OwnKernel], search: Search) -> Order:
    """Return the order of engine='auto', for anything but an image."""
    rival = own[0] if own and direct_wins(own[0], search) else None
    order: Order = ("direct", "cudnn") if rival else ("cudnn", "direct") if own else ("cudnn",)
    if not own:
        search.report.refuse("direct", str(direct.objection(problem)))
    if not (gemms := implicit_gemms(problem, search)):
        return order
    wins = implicit_gemm_wins(gemms[0], rival, search)
    return (IMPLICIT_GEMM, *order) if wins else (*order, IMPLICIT_GEMM)
