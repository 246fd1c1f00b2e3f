"""PyTorch's and NumPy's versions of dnnbind's layers and array functions, with its keywords."""

import functools

import numpy as np
import torch
from scipy import special
from torch.nn import functional

from tests.helpers.support import ACTIVATIONS

NORMS = ("layer_norm", "rms_norm", "group_norm", "batch_norm_training")


def torch_norm(name, x, *, axis=-1, groups=None, scale=None, bias=None, eps, activation=None):
    if name in ("layer_norm", "rms_norm"):
        axes = sorted(np.atleast_1d(axis) % x.ndim)
        last = list(range(-len(axes), 0))
        moved, parameters = x.movedim(axes, last), [scale, bias][: 1 + (name == "layer_norm")]
        shape = moved.shape[-len(axes) :]
        return getattr(functional, name)(moved, shape, *parameters, eps=eps).movedim(last, axes)
    if name == "group_norm":
        y = torch.group_norm(x.contiguous(), groups, None, None, eps)
    else:
        y = torch.batch_norm(x.contiguous(), None, None, None, None, True, 0, eps, False)
    per_channel = (-1, *[1] * (x.ndim - 2))
    y = y if scale is None else y * scale.reshape(per_channel)
    return ACTIVATIONS[activation](y if bias is None else y + bias.reshape(per_channel))


def torch_resize(x, size, mode="linear", **keywords):
    """Resize an axis at a time, as rows of a 2-D image: PyTorch has all modes only for those."""
    for axis, length in enumerate(size, 2):
        rows = x.movedim(axis, -1)
        image = rows.reshape(-1, 1, 1, rows.shape[-1])
        if mode.startswith("nearest"):  # in float64, PyTorch's pick depends on the sizes
            positions = torch.arange(float(rows.shape[-1]))[None, None, None]
            image = image[..., functional.interpolate(positions, (1, length), mode=mode).long()]
        else:
            name = "area" if mode == "area" else f"bi{mode}"
            image = functional.interpolate(image, (1, length), mode=name, **keywords)
        x = image.reshape(*rows.shape[:-1], length).movedim(-1, axis)
    return x


def _attention(q, k, v, causal, mask=None):
    added = torch.zeros(q.shape[2], k.shape[2], dtype=q.dtype)
    added = torch.full_like(added, -torch.inf).triu(1) if causal else added
    if mask is not None:
        added = added + (mask.double().log() if mask.dtype == torch.bool else mask)
    return functional.scaled_dot_product_attention(q, k, v, added, enable_gqa=True)


def _linear(x, w, activation, bias=None, residual=0):
    return ACTIVATIONS[activation](functional.linear(x, w, bias) + residual)


def _cross_entropy(logits, labels, **keywords):
    return functional.cross_entropy(logits, labels, reduction="none", **keywords)


def _topk(a, k, axis):
    order = np.take(np.argsort(-a, axis, kind="stable"), range(k), axis)
    return np.take_along_axis(a, order, axis), order


def _index_add(a, indices, values, axis):
    np.add.at(sums := a.copy(), (slice(None),) * axis + (indices,), values)
    return sums


def scattered(a, indices, values, axis=0, reduce=None):
    """Return what `scatter` gives, one index at a time."""
    merges = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}
    result, before = a.copy(), (slice(None),) * (axis % a.ndim)
    values = np.broadcast_to(values, np.take(a, indices, axis).shape)
    for position, index in np.ndenumerate(indices):
        old, new = result[*before, index], values[*before, *position]
        with np.errstate(all="ignore"):
            result[*before, index] = merges[reduce](old, new) if reduce else new
    return result


_LAYERS = {name: functools.partial(torch_norm, name) for name in NORMS} | {
    "attention": _attention,
    "linear": _linear,
    "resize": torch_resize,
    "cross_entropy": _cross_entropy,
}
_ARRAY_FUNCTIONS = {
    "erf": special.erf,
    "pad": lambda x, widths, mode: np.pad(x, pad_width=widths, mode=mode),
    "topk": _topk,
    "index_add": _index_add,
    "scatter": scattered,
}
_LEAVES = ("x", "scale", "bias", "q", "k", "v", "logits")


def independently(name, **arguments):
    """Return what the operation of that name gives for NumPy operands in float64."""
    if name.removesuffix("_backward") not in _LAYERS:
        arrays = [
            arguments.pop(key) for key, a in [*arguments.items()] if isinstance(a, np.ndarray)
        ]
        return (_ARRAY_FUNCTIONS.get(name) or getattr(np, name))(*arrays, **arguments)
    given = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    if name in _LAYERS:
        y = _LAYERS[name](**given).numpy()
        if name != "batch_norm_training":
            return y
        axes = (0, *range(2, y.ndim))
        return y, arguments["x"].mean(axes), arguments["x"].var(axes)
    dy, _, _ = (given.pop(key, None) for key in ("dy", "y", "stats"))
    if "x_shape" in given:
        given |= {"x": dy.new_zeros(given.pop("x_shape")), "size": dy.shape[2:]}
    leaves = [given[key].requires_grad_() for key in _LEAVES if key in given]
    y = _LAYERS[name.removesuffix("_backward")](**given)
    return tuple(gradient.numpy() for gradient in torch.autograd.grad(y, leaves, dy))
