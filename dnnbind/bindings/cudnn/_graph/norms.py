"""Normalisation nodes."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import Shape, flag, real
from dnnbind._core.dtypes import FLOAT32
from dnnbind.bindings._arguments import member
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._backend import Descriptor
from dnnbind.bindings.cudnn._generated import NormMode
from dnnbind.bindings.cudnn._graph.base import Graph, Node
from dnnbind.bindings.cudnn._graph.tensors import Axes, GraphTensor, Storage
from dnnbind.errors import NotSupportedError

_PER_CHANNEL = NormMode.BATCH_NORM, NormMode.INSTANCE_NORM


class NormNodes(Graph):
    def norm_forward(
        self,
        mode: NormMode | str,
        x: GraphTensor,
        scale: GraphTensor,
        bias: GraphTensor | None = None,
        *,
        eps: float = 1e-5,
        return_stats: bool = False,
    ) -> Any:
        """Return ``(x - mean) * inv_std * scale + bias``, with the statistics of `x` itself.

        ``LAYER_NORM`` and ``RMS_NORM`` are over the axes that `scale` spans. ``BATCH_NORM`` and
        ``INSTANCE_NORM`` take a `scale` of (1, C, 1, ...). With `return_stats` the result is
        ``(y, mean, inv_std)``; those two are float32, and ``RMS_NORM``'s mean is ``None``.
        `y` has the dtype of `x`.
        """
        mode = member(NormMode, mode)
        self._check(x=x, scale=scale, **({} if bias is None else {"bias": bias}))
        shape = _statistics_shape(mode, x, scale)
        if bias is not None and (bias.shape, bias.dtype) != (scale.shape, scale.dtype):
            raise ValueError(f"bias is {bias}, but must have the shape and dtype of {scale}")
        if not real("eps", eps) >= 0:
            raise ValueError(f"eps must not be negative, as {eps} is")
        trains = flag("return_stats", return_stats) or mode in _PER_CHANNEL
        y = self._result(mode.name.lower(), x._spec.packed(None))
        mean = self._statistic("mean", x, shape) if trains and mode != NormMode.RMS_NORM else None
        inv_std = self._statistic("inv_std", x, shape) if trains else None
        phase = raw.CUDNN_NORM_FWD_TRAINING if trains else raw.CUDNN_NORM_FWD_INFERENCE

        def configure(operation: Descriptor, axes: Axes) -> None:
            operation.set(raw.CUDNN_ATTR_OPERATION_NORM_FWD_MODE, raw.CUDNN_TYPE_NORM_MODE, mode)
            operation.set(
                raw.CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, raw.CUDNN_TYPE_NORM_FWD_PHASE, phase
            )

        inputs = {
            raw.CUDNN_ATTR_OPERATION_NORM_FWD_XDESC: x,
            raw.CUDNN_ATTR_OPERATION_NORM_FWD_SCALE_DESC: scale,
            raw.CUDNN_ATTR_OPERATION_NORM_FWD_BIAS_DESC: bias,
            raw.CUDNN_ATTR_OPERATION_NORM_FWD_EPSILON_DESC: self.scalar(eps),
        }
        outputs = {
            raw.CUDNN_ATTR_OPERATION_NORM_FWD_YDESC: y,
            raw.CUDNN_ATTR_OPERATION_NORM_FWD_MEAN_DESC: mean,
            raw.CUDNN_ATTR_OPERATION_NORM_FWD_INV_VARIANCE_DESC: inv_std,
        }
        kind = raw.CUDNN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR
        self._add_norm(mode, x, Node(kind, _present(inputs), _present(outputs), configure))
        return (y, mean, inv_std) if return_stats else y

    def norm_backward(
        self,
        mode: NormMode | str,
        dy: GraphTensor,
        x: GraphTensor,
        scale: GraphTensor,
        mean: GraphTensor | None,
        inv_std: GraphTensor,
    ) -> tuple[GraphTensor, GraphTensor, GraphTensor | None]:
        """Return ``(dx, dscale, dbias)``, from the statistics that `norm_forward` returned.

        Each has the dtype of what it is the gradient of. For ``RMS_NORM``, `mean` and `dbias` are
        ``None``.
        """
        mode = member(NormMode, mode)
        if (mean is None) != (mode is NormMode.RMS_NORM):
            raise ValueError("mean is None for RMS_NORM, and for no other mode")
        statistics = _present({"mean": mean, "inv_std": inv_std})
        self._check(**{"dy": dy, "x": x, "scale": scale, "inv_std": inv_std} | statistics)
        if dy.shape != x.shape:
            raise ValueError(f"dy is {dy}, but must have the shape of {x}")
        shape = _statistics_shape(mode, x, scale)
        for role, each in statistics.items():
            if (each.shape, each.dtype) != (shape, FLOAT32):
                raise ValueError(f"{role} is {each}, but must be float32 {shape}")
        dx = self._result("dx", x._spec.packed(None))
        dscale = self._result("dscale", scale._spec.packed(None), Storage.WORKSPACE)
        dbias = self._result("dbias", scale._spec.packed(None), Storage.WORKSPACE) if mean else None
        for each in filter(None, (dx, dscale, dbias)):
            each._is_final = True
        inputs = {
            raw.CUDNN_ATTR_OPERATION_NORM_BWD_DYDESC: dy,
            raw.CUDNN_ATTR_OPERATION_NORM_BWD_XDESC: x,
            raw.CUDNN_ATTR_OPERATION_NORM_BWD_SCALE_DESC: scale,
            raw.CUDNN_ATTR_OPERATION_NORM_BWD_MEAN_DESC: mean,
            raw.CUDNN_ATTR_OPERATION_NORM_BWD_INV_VARIANCE_DESC: inv_std,
        }
        outputs = {
            raw.CUDNN_ATTR_OPERATION_NORM_BWD_DXDESC: dx,
            raw.CUDNN_ATTR_OPERATION_NORM_BWD_DSCALE_DESC: dscale,
            raw.CUDNN_ATTR_OPERATION_NORM_BWD_DBIAS_DESC: dbias,
        }

        def configure(operation: Descriptor, axes: Axes) -> None:
            operation.set(raw.CUDNN_ATTR_OPERATION_NORM_BWD_MODE, raw.CUDNN_TYPE_NORM_MODE, mode)

        kind = raw.CUDNN_BACKEND_OPERATION_NORM_BACKWARD_DESCRIPTOR
        self._add_norm(mode, x, Node(kind, _present(inputs), _present(outputs), configure))
        return dx, dscale, dbias

    def _add_norm(self, mode: NormMode, x: GraphTensor, node: Node) -> None:
        if mode in _PER_CHANNEL:
            node = node._replace(image=x)
        else:
            self._rows = x
        self._nodes.append(node)

    def _statistic(self, stem: str, x: GraphTensor, shape: Shape) -> GraphTensor:
        result = self._result(stem, x._spec.packed(None, FLOAT32, shape), Storage.WORKSPACE)
        result._keeps_strides = result._is_final = True
        return result


def _present(tensors: dict[Any, GraphTensor | None]) -> dict[Any, GraphTensor]:
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}


def _statistics_shape(mode: NormMode, x: GraphTensor, scale: GraphTensor) -> Shape:
    """Check `scale` against `x`. cuDNN reads the normalised axes from these shapes."""
    if mode in (NormMode.GROUP_NORM, NormMode.ADA_LAYER_NORM):
        raise NotSupportedError(f"the graph has no {mode.name}; LAYER_NORM and pointwise make one")
    for each in (x, scale):
        if each.dtype.kind in "biu":
            raise ValueError(f"a norm takes floats, not {each}")
    ones = (1,) * (len(x.shape) - 2)
    if mode in _PER_CHANNEL:
        if len(x.shape) < 3 or scale.shape != (1, x.shape[1], *ones):
            raise ValueError(f"{mode.name} takes (N, C, ...) and (1, C, 1, ...): {x} and {scale}")
        return scale.shape if mode is NormMode.BATCH_NORM else (*x.shape[:2], *ones)
    spanned = (1,) * (len(x.shape) - len(scale.shape)) + scale.shape
    axes = list(zip(x.shape, spanned, strict=False))
    if len(spanned) > len(x.shape) or any(size not in (1, n) for n, size in axes):
        raise ValueError(f"scale is {scale}, but each of its axes must be 1 or that of {x}")
    is_spanned = [spanned[axis] > 1 for axis in x._spec.order if x.shape[axis] > 1]
    if is_spanned != sorted(is_spanned):  # cuDNN would take it, and normalise rows all the same
        raise ValueError(f"the axes that {scale} spans must be the fastest in the memory of {x}")
    return tuple(n if size == 1 else 1 for n, size in axes)
