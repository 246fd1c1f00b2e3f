"""An attention's candidates: cuDNN's fused engines and dnnbind's own kernels, best first."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from dnnbind._backends.cuda.cudnn.graphs import graph_candidates
from dnnbind._backends.cuda.jit.compile import WORTH_COMPILING
from dnnbind._backends.cuda.ops.attention import direct, fused
from dnnbind._backends.cuda.planning.candidate import Candidate
from dnnbind._backends.cuda.planning.select import Search
from dnnbind._core.dtypes import is_half
from dnnbind._core.problems.attention import AnyAttention
from dnnbind.errors import LibraryNotFoundError

# One block walks a whole sequence, so little work is quick only if the sequences are short too.
_SHORT_SEQUENCE = 128


def candidates(problem: AnyAttention, search: Search) -> Iterator[Candidate]:
    """Yield the candidates. cuDNN is loaded only when the iterator gets to it, or for tuning."""
    search.report.adviser = functools.partial(_advice, problem)
    for engine in _order(problem, search):
        if engine == "direct":
            yield from direct.candidates(problem, search.gpu.properties)
        elif _has_cudnn(search):
            staged = fused.StagedAttention(problem)
            yield from graph_candidates(search.gpu.cudnn(), staged, search.report)


def _order(problem: AnyAttention, search: Search) -> tuple[str, ...]:
    """Return the engines to try, and note why."""
    engine, report = search.policy.engine, search.report
    if engine == "direct" or not problem.multiply_adds:
        return ("direct",)
    if reason := fused.objection(problem, search.gpu.properties.capability):
        report.refuse("cudnn", reason)
        return ("direct",) if engine == "auto" else ()
    if search.tuner and _has_cudnn(search):
        search.versions.add(search.gpu.cudnn().platform)
    if engine == "cudnn":
        return ("cudnn",)
    if problem.multiply_adds < WORTH_COMPILING and max(problem.scores_shape[2:]) <= _SHORT_SEQUENCE:
        report.note("order", "cuDNN compiles for each shape, which so little work cannot repay")
        return "direct", "cudnn"
    return "cudnn", "direct"


def _has_cudnn(search: Search) -> bool:
    try:
        search.gpu.cudnn()
    except LibraryNotFoundError:
        if search.policy.engine == "cudnn":
            raise
        search.report.refuse("cudnn", "the library was not found")
        return False
    return True


def _advice(problem: AnyAttention, engine: str) -> Iterator[str]:
    """Yield the changes to the call that would speed that engine up."""
    if engine.startswith("cudnn"):
        if problem.mask and fused.can_saturate(problem.mask):
            yield "a bool or float16 mask takes fewer passes, as it needs no clamping"
    elif not is_half(problem.q.dtype) and problem.multiply_adds >= WORTH_COMPILING:
        yield "float16 and bfloat16 run on tensor cores, from Ampere on"
