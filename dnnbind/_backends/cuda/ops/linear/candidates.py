"""A dense layer's candidates, ranked by their estimated times: our two kernels, and libraries."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from dnnbind._backends.cuda.cards import MEASURED_SM
from dnnbind._backends.cuda.jit.compile import WORTH_COMPILING
from dnnbind._backends.cuda.ops.linear import costs, gemm, mma
from dnnbind._backends.cuda.ops.linear.base import LinearCandidate
from dnnbind._backends.cuda.ops.linear.libraries import CublasLt, Unfused, fused_activation
from dnnbind._backends.cuda.ops.linear.staging import Operands
from dnnbind._backends.cuda.ops.linear.tiles import TILES
from dnnbind._backends.cuda.planning.candidate import Built, Candidate, OnlyCandidate
from dnnbind._backends.cuda.planning.launch_list import LaunchList, named_slices
from dnnbind._backends.cuda.planning.select import Search
from dnnbind._core.elementwise.expression import apply, inputs_for
from dnnbind._core.problems.linear import GatedLinearProblem, LinearProblem
from dnnbind._core.spec import packed_spec


class Offer(NamedTuple):
    """A candidate, and what decides its rank."""

    candidate: LinearCandidate
    microseconds: float
    #: Whether it comes after the others however fast it is, so that only tuning picks it.
    is_held_back: bool


def candidates(problem: LinearProblem, search: Search) -> list[Candidate]:
    """Return the candidates of a layer with or without a gate."""
    problem = problem.in_memory_order()
    if not (problem.result.size and problem.terms):
        given = named_slices(problem.operands)
        return [OnlyCandidate(functools.partial(Unfused(problem).add, given=given))]
    return [offer.candidate for offer in offers(problem, search)]


def offers(problem: LinearProblem, search: Search) -> list[Offer]:
    """Return the offers for a problem that is in memory order and not empty, best first."""
    found = list(_mma_offers(problem, search))
    if isinstance(problem, GatedLinearProblem):
        found += _gate_first_offers(problem, search)
    else:
        found += *_wgmma_offers(problem, search), *_library_offers(problem, search)
    return sorted(found, key=lambda offer: (offer.is_held_back, offer.microseconds))


def _mma_offers(problem: LinearProblem, search: Search) -> Iterator[Offer]:
    """Where it saves no launch, the kernel must be worth compiling, and the estimates measured."""
    gpu, engine = search.gpu.properties, search.policy.engine
    if reason := mma.objection(problem, gpu):
        search.report.refuse("direct mma kernel", reason)
    elif engine != "cudnn":
        may_gain = _saves_launch(problem) or (_is_large(problem) and gpu.capability == MEASURED_SM)
        product = mma.Product.of(problem)
        for tile in TILES:
            time = costs.mma_time(problem, product, tile, gpu.multiprocessors)
            yield Offer(mma.Mma(problem, tile), time, engine != "direct" and not may_gain)


def _wgmma_offers(problem: LinearProblem, search: Search) -> Iterator[Offer]:
    """The kernel's product is no faster than cuBLASLt's, so it must save a pass over the result."""
    gpu, engine = search.gpu.properties, search.policy.engine
    if reason := gemm.objection(problem, gpu):
        search.report.refuse("direct wgmma kernel", reason)
    elif engine != "cudnn":
        may_gain = _saves_launch(problem) and _is_large(problem)
        for slabs in (2, 1):
            time = costs.wgmma_time(problem, slabs, gpu.multiprocessors)
            yield Offer(gemm.Gemm(problem, slabs), time, engine != "direct" and not may_gain)


def _library_offers(problem: LinearProblem, search: Search) -> Iterator[Offer]:
    product = costs.library_time(problem, search.gpu.properties.multiprocessors)
    nbytes, is_held_back = problem.result.nbytes, search.policy.engine == "direct"
    unfused = product + costs.pass_time(2 * nbytes)  # the sums are twice as wide
    if _has_wide_bias(problem):
        yield Offer(CublasLt(problem), unfused, is_held_back)  # which refuses, and says why
    else:
        epilogue = costs.pass_time(nbytes) if _saves_launch(problem) else 0
        yield Offer(CublasLt(problem), product + epilogue, is_held_back)
    yield Offer(Unfused(problem), unfused, is_held_back)


def _gate_first_offers(problem: GatedLinearProblem, search: Search) -> Iterator[Offer]:
    """Yield the best of each family for what is left after the multiplication."""
    best: dict[str, Offer] = {}
    for offer in offers(
        problem.ungated(packed_spec(problem.x.shape, problem.x.dtype, None)), search
    ):
        best.setdefault(offer.candidate.family, offer)
    for plain, time, is_held_back in best.values():
        total = costs.pass_time(problem.x.nbytes) + time
        yield Offer(_GateFirst(problem, plain), total, is_held_back)


def _saves_launch(problem: LinearProblem) -> bool:
    """Tell whether cuBLASLt alone cannot compute a problem."""
    is_gated = isinstance(problem, GatedLinearProblem)
    return is_gated or _has_wide_bias(problem) or fused_activation(problem) != problem.activation


def _has_wide_bias(problem: LinearProblem) -> bool:
    return bool(problem.bias and problem.bias.dtype != problem.x.dtype)


def _is_large(problem: LinearProblem) -> bool:
    return problem.result.size * problem.terms >= WORTH_COMPILING


class _GateFirst(LinearCandidate):
    def __init__(self, problem: GatedLinearProblem, plain: LinearCandidate) -> None:
        super().__init__(problem)
        self._plain = plain

    def __str__(self) -> str:
        return f"multiply, then {self._plain}"

    @property
    def family(self) -> str:
        return self._plain.family

    def add(self, launches: LaunchList, given: Operands) -> Built | str:
        left, x = dict(given), given["x"]
        factors = x, left.pop("gate")
        left["x"] = launches.scratch(packed_spec(x.spec.shape, x.spec.dtype, None))
        product = apply("multiply", *inputs_for(*(each.spec for each in factors)))
        launches.elementwise(product, factors, left["x"])
        if isinstance(refusal := self._plain.add(launches, left), str):
            return refusal
        launches.engine = str(self)
        return Built.counted(launches)
