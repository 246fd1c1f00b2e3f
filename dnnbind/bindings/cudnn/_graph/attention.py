"""Attention, written out as the nodes from which cuDNN recognises its fused kernels.

cuDNN also has one node for attention, but that lacks masks and a usable gradient before 9.21. The
engines match the pattern closely: a node that looks redundant here is one that they look for.
"""

from __future__ import annotations

import functools
import math
from typing import Any, TypeVar

from dnnbind._core.arguments import Shape, flag, real
from dnnbind._core.dtypes import BOOL, FLOAT32, DType, is_half
from dnnbind._core.layout import broadcasts_to
from dnnbind._core.spec import FULL_ALIGNMENT, packed_spec
from dnnbind.bindings.cudnn._generated import PointwiseMode, ReductionMode
from dnnbind.bindings.cudnn._graph.matrices import MatrixNodes
from dnnbind.bindings.cudnn._graph.pointwise import PointwiseNodes
from dnnbind.bindings.cudnn._graph.random import RandomNodes
from dnnbind.bindings.cudnn._graph.tensors import GraphTensor, Storage
from dnnbind.bindings.cudnn._library import version
from dnnbind.errors import NotSupportedError

_T = TypeVar("_T")
# The faults that cudnn-frontend steers around: any attention, and gradients for a ragged last tile.
_FIRST_VERSION, _FIRST_VERSION_FOR_ANY_LENGTH, _TILE = 91002, 91501, 128


class AttentionNodes(PointwiseNodes, MatrixNodes, RandomNodes):
    def attention(
        self,
        q: GraphTensor,
        k: GraphTensor,
        v: GraphTensor,
        *,
        scale: float | None = None,
        causal: bool = False,
        mask: GraphTensor | None = None,
        dropout: GraphTensor | None = None,
        return_stats: bool = False,
    ) -> Any:
        """Return ``softmax(q @ k.T * scale + mask) @ v``, for 16-bit floats of (B, H, S, D).

        `k` and `v` may have fewer heads. `scale` is ``D ** -0.5`` by default. With `causal`, query
        `i` sees the keys up to `i`. `dropout` is a ``BERNOULLI`` `rng` of the scores' shape: the
        weights that it keeps are divided by its probability. With `return_stats` the result is
        ``(y, stats)``, where `stats` is each row's log-sum-exp, as float32 (B, H, S, 1).
        """
        scale = self._check_attention(q, k, v, scale, mask)
        self._check_dropout(dropout, q, k)
        causal, return_stats = flag("causal", causal), flag("return_stats", return_stats)
        scores = self._scores(q, self._transposed(k), self.scalar(scale), mask)
        scores = self._causal(scores) if causal else scores
        peak = self._over_rows(ReductionMode.MAX, scores)
        weights = self.pointwise("EXP", self.pointwise("SUB", scores, peak))
        total = self._over_rows(ReductionMode.ADD, weights)
        stats = self.pointwise("ADD", peak, self.pointwise("LOG", total))
        stats._keeps_strides = stats._is_final = True
        self._unread.add(stats)
        weights = self._dropped(self.pointwise("DIV", weights, total), dropout)
        weights._spec = weights._spec.packed(None, q.dtype)
        y = self._product(weights, v)
        y._spec, y._is_final = q._spec.packed(None, shape=y.shape), True
        self._attended.append(y)
        return (y, stats) if return_stats else y

    def attention_backward(
        self,
        dy: GraphTensor,
        q: GraphTensor,
        k: GraphTensor,
        v: GraphTensor,
        y: GraphTensor,
        stats: GraphTensor,
        *,
        scale: float | None = None,
        causal: bool = False,
        mask: GraphTensor | None = None,
        dropout: GraphTensor | None = None,
    ) -> tuple[GraphTensor, GraphTensor, GraphTensor]:
        """Return ``(dq, dk, dv)``. `y` and `stats` are what `attention` returned.

        `dq` is summed with atomic additions, so its last bits vary from run to run.
        """
        scale, causal = self._check_attention(q, k, v, scale, mask), flag("causal", causal)
        self._check(dy=dy, y=y, stats=stats)
        self._check_dropout(dropout, q, k)
        for role, each in (("dy", dy), ("y", y)):
            if (each.shape, each.dtype) != (shape := (*q.shape[:3], v.shape[3]), q.dtype):
                raise ValueError(f"{role} is {each}, but must be {q.dtype} {shape}")
            _check_rows(each)
            self._strided.add(each)
        if q.shape[2] == k.shape[2] == 1:
            raise NotSupportedError(f"cuDNN has no gradient for one query, {q}, and one key")
        if k.shape[2] % _TILE and version() < _FIRST_VERSION_FOR_ANY_LENGTH:
            raise NotSupportedError(f"before cuDNN 9.15.1, the S of {k} must be a multiple of 128")
        rows = packed_spec((*q.shape[:3], 1), FLOAT32, None)
        if stats.shape != rows.shape or not rows.same_block(stats._spec):
            raise ValueError(f"stats is {stats}, but must be {rows}")
        factor, keys = self.scalar(scale), self._transposed(k)
        mask = mask and self._row_for_each_query(mask, q.shape[2])

        kept = dropout._value if dropout else 1
        row_sums = self._over_rows(ReductionMode.ADD, self.pointwise("MUL", dy, y))
        row_sums = self.pointwise("MUL", row_sums, kept)
        row_sums._spec, row_sums._storage = rows, Storage.WORKSPACE
        scores = self.pointwise("SUB", self._scores(q, keys, factor, mask), stats)
        weights = self.pointwise("EXP", self._causal(scores) if causal else scores)
        used = self._transpose_node(self._dropped(weights, dropout), q.dtype)
        dv = self._gradient(self._product(used, dy), v)
        dweights = self._product(dy, self._transposed(v))
        dweights = self.pointwise("MUL", dweights, dropout) if dropout else dweights
        dscores = self.pointwise("MUL", self.pointwise("SUB", dweights, row_sums), weights)
        dscores = self.pointwise("MUL", dscores, 1 / kept) if dropout else dscores
        dscores = self.pointwise("MUL", dscores, factor)
        dk = self._gradient(self._product(self._transpose_node(dscores, q.dtype), q), k)
        # A float32 accumulator in memory selects the kernel whose workspace is linear in S.
        sums = self._product(dscores, self._transpose_node(keys, k.dtype))
        sums._storage, self._adds_atomically = Storage.WORKSPACE, True
        return self._gradient(self.pointwise("IDENTITY", sums), q), dk, dv

    @functools.cached_property
    def _attended(self) -> list[GraphTensor]:
        """The results, whose strides `output` may still change."""
        return []

    def _check_complete(self) -> None:
        super()._check_complete()
        for each in self._attended:
            _check_rows(each)
        self._strided.update(self._attended)

    def _check_attention(
        self, q: GraphTensor, k: GraphTensor, v: GraphTensor, scale: Any, mask: GraphTensor | None
    ) -> float:
        """Return the scale."""
        self._check(q=q, k=k, v=v, **({} if mask is None else {"mask": mask}))
        if not is_half(q.dtype) or self._compute != FLOAT32:
            raise ValueError(
                f"q is {q}, and compute_dtype {self._compute}; attention takes float16 or "
                "bfloat16, and computes in float32"
            )
        for role, each in (("q", q), ("k", k), ("v", v)):
            if len(each.shape) != 4 or (each.shape[0], each.dtype) != (q.shape[0], q.dtype):
                raise ValueError(
                    f"{role} is {each}; q, k and v are (B, H, S, D), of one B and dtype"
                )
            if q.shape[1] % each.shape[1]:
                raise ValueError(f"the heads of {role}, {each}, must divide those of {q}")
            _check_rows(each)
        if k.shape[3] != q.shape[3] or k.shape[2] != v.shape[2]:
            raise ValueError(f"k is {k}, but must have the D of {q} and the S of {v}")
        if mask is not None:
            _check_mask(mask, (*q.shape[:3], k.shape[2]), q.dtype)
        if version() < _FIRST_VERSION:
            raise NotSupportedError("attention needs cuDNN 9.10.2 or later")
        return q.shape[3] ** -0.5 if scale is None else real("scale", scale)

    def _check_dropout(self, dropout: GraphTensor | None, q: GraphTensor, k: GraphTensor) -> None:
        if dropout is not None:
            self._check(dropout=dropout)
            if dropout.shape != (shape := (*q.shape[:3], k.shape[2])) or not dropout._value:
                raise ValueError(
                    f"dropout is {dropout}, but must be a BERNOULLI rng of shape {shape}, "
                    "with a probability above 0"
                )

    def _dropped(self, weights: GraphTensor, dropout: GraphTensor | None) -> GraphTensor:
        if dropout is None:
            return weights
        return self.pointwise("MUL", self.pointwise("MUL", weights, dropout), 1 / dropout._value)

    def _scores(
        self, q: GraphTensor, keys: GraphTensor, scale: GraphTensor, mask: GraphTensor | None
    ) -> GraphTensor:
        scores = self.pointwise("MUL", self._product(q, keys), scale)
        return scores if mask is None else self.pointwise("ADD", scores, mask)

    def _row_for_each_query(self, mask: GraphTensor, queries: int) -> GraphTensor:
        """The gradient's kernels step from row to row although a mask has only one."""
        batch, heads, rows, keys = (1,) * (4 - len(mask.shape)) + mask.shape
        if rows == queries:
            return mask
        view = self._view(mask, (batch, heads, queries, keys), (heads * keys, keys, 0, 1))
        self._strided.add(view)
        return view

    def _causal(self, scores: GraphTensor) -> GraphTensor:
        row, column = (self.pointwise("GEN_INDEX", scores, axis=axis) for axis in (2, 3))
        is_seen = self._pointwise(PointwiseMode.CMP_GE, [row, column], compute=BOOL)
        return self.pointwise("BINARY_SELECT", scores, -math.inf, is_seen)

    def _over_rows(self, mode: ReductionMode, x: GraphTensor) -> GraphTensor:
        return self._reduction(mode, x, (*x.shape[:3], 1))

    def _product(self, a: GraphTensor, b: GraphTensor) -> GraphTensor:
        """Multiply for each head of `a`. Several of them may share one of `b`."""
        return self._matmul(a, b, a.shape[:2], FLOAT32)

    def _transposed(self, x: GraphTensor) -> GraphTensor:
        return self._restride(x, _swapped(x.shape), _swapped(x.strides))

    def _transpose_node(self, x: GraphTensor, dtype: DType) -> GraphTensor:
        return self._reshape_node(x, _swapped(x.shape), _swapped(x.strides), dtype)

    def _gradient(self, value: GraphTensor, of: GraphTensor) -> GraphTensor:
        """Sum over the heads that share one of `of`, and store the result like `of`."""
        if value.shape != of.shape:
            value._spec = value._spec.packed(None, of.dtype)
            value = self._reduction(ReductionMode.ADD, value, of.shape)
        value._spec, value._storage = of._spec.packed(None), Storage.WORKSPACE
        value._is_final = True
        self._attended.append(value)
        return value


def _check_mask(mask: GraphTensor, scores: Shape, dtype: DType) -> None:
    if mask.dtype not in (dtype, FLOAT32):
        raise ValueError(f"mask is {mask}, but must be floats to add: {dtype} or float32")
    if len(mask.shape) > 4 or not broadcasts_to(mask.shape, scores):
        raise ValueError(f"mask is {mask}, but must broadcast to {scores}")
    is_input = mask._storage in (Storage.INPUT, Storage.VIEW)
    if not (is_input and mask._spec.is_packed(False) and mask.shape[-1:] == scores[3:]):
        raise ValueError(
            f"mask is {mask}, but must be a row-major input, with {scores[3]} values in each row"
        )


def _check_rows(x: GraphTensor) -> None:
    """Raise unless each row is aligned and contiguous: cuDNN's heuristics crash on others.

    Axes of size 1 are given strides that say so too.
    """
    unit, span = FULL_ALIGNMENT // x.dtype.itemsize, x.nbytes // x.dtype.itemsize
    axes = zip(x.shape[:3], x.strides, strict=False)
    strides = [span if size == 1 and step % unit else step for size, step in axes]
    is_aligned = x._spec.alignment == FULL_ALIGNMENT and not any(
        n % unit for n in (*strides, x.shape[3])
    )
    if x.strides[3] != 1 or not is_aligned:
        raise ValueError(
            f"attention needs the stride 1 along the D of {x}, and its address, D and other "
            f"strides in multiples of {FULL_ALIGNMENT} bytes"
        )
    x._spec = x._spec.restrided(x.shape, (*strides, 1))


def _swapped(values: tuple[_T, ...]) -> tuple[_T, ...]:
    return (*values[:2], values[3], values[2])
