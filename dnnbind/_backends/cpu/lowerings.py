"""Which function computes which problem."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnbind._backends.base import Executable
from dnnbind._backends.cpu import (
    attention,
    boxes,
    cross_entropy,
    dropout,
    elementwise,
    grid_sample,
    linear,
    matmul,
    nonzero,
    norm,
    pool,
    random,
    rearrange,
    recurrent,
    reduce,
    resize,
    softmax,
    sort,
)
from dnnbind._backends.cpu.conv import Im2colConv
from dnnbind._backends.cpu.conv_gradients import TapwiseGradient
from dnnbind._backends.cpu.filter import correlation, each_channel, separable
from dnnbind._backends.cpu.tiles import TiledConv
from dnnbind._core.buffer import Buffer
from dnnbind._core.problems.attention import AttentionGradientProblem, AttentionProblem
from dnnbind._core.problems.base import Problem, Scalars
from dnnbind._core.problems.boxes import DecodeProblem, IouProblem, NmsProblem
from dnnbind._core.problems.conv import ConvProblem, Direction, ImageProblem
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
from dnnbind._core.view import View

_FUNCTIONS: dict[type[Problem], Callable[[Any, Sequence[View], Scalars], None]] = {
    ElementwiseProblem: elementwise.elementwise,
    ElementwiseBatchProblem: elementwise.batch,
    SeparableProblem: separable,
    CorrelationProblem: correlation,
    ImageProblem: each_channel,
    MatmulProblem: matmul.matmul,
    NormProblem: norm.norm,
    AddNormProblem: norm.norm,
    BatchNormProblem: norm.norm,
    NormGradientProblem: norm.norm_gradient,
    GridSampleProblem: grid_sample.grid_sample,
    ResizeProblem: resize.resize,
    LinearProblem: linear.linear,
    GatedLinearProblem: linear.linear,
    PoolProblem: pool.pool,
    PoolGradientProblem: pool.pool_gradient,
    ConcatProblem: rearrange.copy_pieces,
    TileProblem: rearrange.copy_pieces,
    TakeProblem: rearrange.take,
    ReduceProblem: reduce.reduce,
    ArgmaxProblem: reduce.reduce,
    CumsumProblem: reduce.cumsum,
    TopkProblem: sort.topk,
    PadProblem: rearrange.pad,
    TakeAlongProblem: rearrange.take_along,
    ScatterProblem: rearrange.scatter,
    MarkNonzeroProblem: nonzero.mark_nonzero,
    ListNonzeroProblem: nonzero.list_nonzero,
    SoftmaxProblem: softmax.softmax,
    CrossEntropyProblem: cross_entropy.cross_entropy,
    DropoutProblem: dropout.dropout,
    RandomProblem: random.random,
    AttentionProblem: attention.attention,
    AttentionGradientProblem: attention.attention_gradient,
    RecurrentProblem: recurrent.recurrent,
    SortProblem: sort.sort,
    DecodeProblem: boxes.decode,
    IouProblem: boxes.iou,
    NmsProblem: boxes.nms,
}


def lower(problem: Problem, unowned: Buffer) -> Executable:
    """Return the CPU's only executable for a problem. Raw addresses become views of `unowned`."""
    specs, has_work = tuple(problem.operands.values()), any(spec.size for spec in problem.results)
    conv = _convolution(problem) if isinstance(problem, ConvProblem) else None

    def run(pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
        if has_work:
            views = list(map(functools.partial(View, unowned), pointers, specs))
            # In a copy of the context, so that no interrupt can leave NumPy's settings changed.
            contextvars.copy_context().run(compute, views, scalars)

    def compute(views: list[View], scalars: Scalars) -> None:
        np.seterr(all="ignore")  # as on a GPU, infinities and NaN are just results
        if conv:
            conv.run(views, scalars)
        else:
            _FUNCTIONS[type(problem)](problem, views, scalars)

    if conv:
        return Executable(run, conv.engine, problem.results, explain=conv.explain)
    return Executable(run, "host", problem.results, explain=lambda: ["route: NumPy"])


def _convolution(problem: ConvProblem) -> TiledConv | None:
    if isinstance(problem, ImageProblem) and problem.has_one_kernel:
        return None
    return (Im2colConv if problem.direction is Direction.FORWARD else TapwiseGradient)(problem)
