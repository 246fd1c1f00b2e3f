"""The untuned choice among dnnbind's own kernels, and between the best of them and cuDNN.

``python -m benchmarks heuristics`` judges it on random layers.
"""

from __future__ import annotations

from dnnbind._backends.cuda import cards
from dnnbind._backends.cuda.jit.compile import WORTH_COMPILING
from dnnbind._backends.cuda.ops.conv import (
    costs,
    direct,
    implicit_costs,
    implicit_gemm,
    stem,
    wgrad,
)
from dnnbind._backends.cuda.ops.conv.correlation import Correlation
from dnnbind._backends.cuda.ops.conv.costs import OwnKernel
from dnnbind._backends.cuda.ops.conv.implicit_gemm import ImplicitGemm
from dnnbind._backends.cuda.planning.select import Search
from dnnbind._core.problems.conv import ConvProblem, Direction, ImageProblem
from dnnbind.bindings.cuda._driver import DeviceProperties
from dnnbind.errors import LibraryNotFoundError

# cuDNN may launch a kernel for each group. Then even this few multiply-adds repay compiling.
_WORTH_ONE_LAUNCH = 1 << 16
# A GEMM's tile is mostly padding, on any GPU, for a group with at most so many channels in and out.
_TOO_FEW_FOR_GEMM = 4
# Above this stride the filter's taps give a GEMM its depth, and our kernels reuse no input.
_MAX_STRUCTURAL_STRIDE = 4


def own_kernels(problem: ConvProblem, properties: DeviceProperties) -> list[OwnKernel]:
    """Return the candidates of dnnbind's own kernels, the most promising first."""
    contenders, others = kernels_to_compare(problem, properties)
    if properties.capability == cards.MEASURED_SM and len(contenders) > 1:
        contenders.sort(key=lambda each: costs.of_kernel(each).microseconds)
    return contenders + others


def kernels_to_compare(
    problem: ConvProblem, properties: DeviceProperties
) -> tuple[list[OwnKernel], list[OwnKernel]]:
    """Return the candidates that the cost model chooses from, and those that only tuning tries.

    The former are few, so that a new size seldom needs a new kernel.
    """
    if not problem.has_multiply_adds or direct.objection(problem):
        return [], []
    work = Correlation.of(problem)
    if problem.direction is Direction.FILTER:
        best, *rest = wgrad.candidates(work, properties)
        return [best], [*rest]
    plain, stems = direct.candidates(work), stem.candidates(work, properties)
    smaller = plain[1:] and plain[1].tile.sums < plain[0].tile.sums
    count = 2 if smaller and not isinstance(problem, ImageProblem) else 1
    return [*plain[:count], *stems[:1]], [*plain[count:], *stems[1:]]


def direct_wins(best: OwnKernel, search: Search) -> bool:
    """Tell whether the best of dnnbind's own kernels goes before cuDNN.

    The cost model decides where it was measured. Anywhere else the win must be structural. If the
    two agree, cuDNN is not loaded for its version.
    """
    problem = best.work.problem
    grouped = problem.geometry.groups > 1
    if problem.multiply_adds < (_WORTH_ONE_LAUNCH if grouped else WORTH_COMPILING):
        return False
    if is_plainly_depthwise(problem):
        return True
    few = max(best.work.group_inputs, best.work.group_outputs) <= _TOO_FEW_FOR_GEMM
    structural = few and max(problem.geometry.stride) <= _MAX_STRUCTURAL_STRIDE
    if search.gpu.properties.capability != cards.MEASURED_SM:
        return structural
    cudnn = costs.of_cudnn(problem, search.policy.tf32)
    modelled = costs.of_kernel(best).microseconds < cudnn.microseconds
    try:
        return modelled if modelled == structural or search.gpu.cudnn().is_measured else structural
    except LibraryNotFoundError:
        return True


def implicit_gemms(problem: ConvProblem, search: Search) -> list[ImplicitGemm]:
    """Return the implicit GEMM's candidates, the most promising first; or note why it has none."""
    gpu = search.gpu.properties
    if not implicit_gemm.applies_to(problem, gpu):
        return []
    if reason := implicit_gemm.objection(problem):
        search.report.refuse(implicit_gemm.ENGINE, reason)
        return []
    every = (ImplicitGemm(problem, tile) for tile in implicit_gemm.TILES)
    return sorted(every, key=lambda each: implicit_costs.own_time(each, gpu.multiprocessors))


def implicit_gemm_wins(best: ImplicitGemm, rival: OwnKernel | None, search: Search) -> bool:
    """Tell whether the implicit GEMM goes before cuDNN, and any `rival` that beats cuDNN."""
    problem, gpu = best.problem, search.gpu.properties
    if gpu.capability != cards.MEASURED_SM or problem.multiply_adds < WORTH_COMPILING:
        return False
    other = implicit_costs.cudnn_time(problem, gpu.multiprocessors)
    if rival:
        other = min(other, costs.of_kernel(rival).microseconds)
    if implicit_costs.own_time(best, gpu.multiprocessors) > implicit_costs.MARGIN * other:
        return False
    try:
        return search.gpu.cudnn().is_measured
    except LibraryNotFoundError:
        return True


def is_plainly_depthwise(problem: ConvProblem) -> bool:
    """Tell whether each of several channels has a few filters of its own. That is no GEMM at all.

    cuDNN's depthwise engines are seldom faster than ours, and some compile for each size.
    """
    filters = problem.w.shape[0] // problem.geometry.groups
    return problem.is_depthwise and filters <= _TOO_FEW_FOR_GEMM
