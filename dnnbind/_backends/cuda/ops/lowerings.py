"""Which candidates each kind of problem has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from dnnbind._backends.cuda.ops import (
    boxes,
    concat,
    cross_entropy,
    cumsum,
    dropout,
    elementwise,
    grid_sample,
    matmul,
    nonzero,
    pad,
    pool,
    random,
    rearrange,
    recurrent,
    reduce,
    scatter,
    softmax,
    sort,
    topk,
)
from dnnbind._backends.cuda.ops.attention import candidates as attention
from dnnbind._backends.cuda.ops.conv import candidates as conv
from dnnbind._backends.cuda.ops.filter import lowering as filters
from dnnbind._backends.cuda.ops.linear import candidates as linear
from dnnbind._backends.cuda.ops.norm import lowering as norm
from dnnbind._backends.cuda.ops.resize import lowering as resize
from dnnbind._backends.cuda.planning.candidate import Built, Candidate, OnlyCandidate
from dnnbind._backends.cuda.planning.launch_list import LaunchList
from dnnbind._backends.cuda.planning.select import Search
from dnnbind._core.problems.attention import AttentionGradientProblem, AttentionProblem
from dnnbind._core.problems.base import Problem
from dnnbind._core.problems.boxes import DecodeProblem, IouProblem, NmsProblem
from dnnbind._core.problems.conv import ConvProblem, ImageProblem
from dnnbind._core.problems.cross_entropy import CrossEntropyProblem
from dnnbind._core.problems.dropout import DropoutProblem
from dnnbind._core.problems.elementwise import ElementwiseBatchProblem, ElementwiseProblem
from dnnbind._core.problems.filter import CorrelationProblem, SeparableProblem
from dnnbind._core.problems.grid_sample import GridSampleProblem
from dnnbind._core.problems.linear import GatedLinearProblem, LinearProblem
from dnnbind._core.problems.matmul import MatmulProblem
from dnnbind._core.problems.nonzero import ListNonzeroProblem, MarkNonzeroProblem
from dnnbind._core.problems.norm import (
    AddNormProblem,
    BatchNormProblem,
    NormGradientProblem,
    NormProblem,
)
from dnnbind._core.problems.pool import PoolGradientProblem, PoolProblem
from dnnbind._core.problems.random import RandomProblem
from dnnbind._core.problems.rearrange import (
    ConcatProblem,
    PadProblem,
    ScatterProblem,
    TakeAlongProblem,
    TakeProblem,
    TileProblem,
)
from dnnbind._core.problems.recurrent import RecurrentProblem
from dnnbind._core.problems.reduce import (
    ArgmaxProblem,
    CumsumProblem,
    ReduceProblem,
    SoftmaxProblem,
    SortProblem,
    TopkProblem,
)
from dnnbind._core.problems.resize import ResizeProblem

#: The problems with several candidates, and the functions that offer them, best first.
_CHOICES: dict[type[Problem], Callable[[Any, Search], Iterable[Candidate]]] = {
    ConvProblem: conv.candidates,
    ImageProblem: conv.candidates,
    LinearProblem: linear.candidates,
    GatedLinearProblem: linear.candidates,
    AttentionProblem: attention.candidates,
    AttentionGradientProblem: attention.candidates,
}
#: The problems with one candidate, and the lowerings that fill its launch list. A lowering is not
#: called if the results are empty.
_LOWERINGS: dict[type[Problem], Callable[[LaunchList, Any], None]] = {
    ElementwiseProblem: elementwise.elementwise,
    ElementwiseBatchProblem: elementwise.batch,
    SeparableProblem: filters.separable,
    CorrelationProblem: filters.correlation,
    MatmulProblem: matmul.matmul,
    NormProblem: norm.norm,
    AddNormProblem: norm.norm,
    BatchNormProblem: norm.norm,
    NormGradientProblem: norm.norm_gradient,
    GridSampleProblem: grid_sample.grid_sample,
    ResizeProblem: resize.resize,
    PoolProblem: pool.pool,
    PoolGradientProblem: pool.pool_gradient,
    ConcatProblem: concat.concat,
    TileProblem: rearrange.tile,
    TakeProblem: rearrange.take,
    ReduceProblem: reduce.reduce,
    ArgmaxProblem: reduce.reduce,
    CumsumProblem: cumsum.cumsum,
    TopkProblem: topk.topk,
    PadProblem: pad.pad,
    TakeAlongProblem: rearrange.take_along,
    ScatterProblem: scatter.scatter,
    MarkNonzeroProblem: nonzero.mark_nonzero,
    ListNonzeroProblem: nonzero.list_nonzero,
    SoftmaxProblem: softmax.softmax,
    CrossEntropyProblem: cross_entropy.cross_entropy,
    DropoutProblem: dropout.dropout,
    RandomProblem: random.random,
    RecurrentProblem: recurrent.recurrent,
    SortProblem: sort.sort,
    DecodeProblem: boxes.decode,
    IouProblem: boxes.iou,
    NmsProblem: boxes.nms,
}


def has_choice(problem: Problem) -> bool:
    """Tell whether a problem may have more than one candidate."""
    return type(problem) in _CHOICES


def candidates(problem: Problem, search: Search) -> Iterable[Candidate]:
    """Return the candidates of any problem."""
    if has_choice(problem):
        return _CHOICES[type(problem)](problem, search)
    return [OnlyCandidate(functools.partial(_lower, problem))]


def _lower(problem: Problem, launches: LaunchList) -> Built:
    if any(result.size for result in problem.results):
        _LOWERINGS[type(problem)](launches, problem)
    return Built.counted(launches)
