"""PyTorch's layers on dnnbind's functions, and `convert`. Pickled models name these classes."""

from __future__ import annotations

import copy
import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from dnnbind.integrations.torch import _convolution, _interpolation, _norms, _pooling
from dnnbind.integrations.torch._arguments import is_jit_tracing

_Model = TypeVar("_Model", bound=nn.Module)

# PyTorch's layer norm gives each row a block of threads, which a row of this length leaves idle.
_SHORT_ROW = 256
_LARGE_IMAGES = 1 << 22


class _Layer:
    """Takes the place of the PyTorch layer that is its other base, with the same state."""

    #: Whether dnnbind takes every input, and not only those on which it gains.
    _takes_everything = True

    def __prepare_scriptable__(self) -> Any:
        """TorchScript gets PyTorch's layer, with the same parameters."""
        layer = copy.copy(self)
        layer.__class__ = type(self).__bases__[1] if type(self) in _LAYERS else type(self)
        return layer

    def _takes(self, x: Tensor) -> bool:
        if self._takes_everything:
            return True
        # A compiler fuses PyTorch's own layer with its neighbours.
        if torch.compiler.is_compiling() or type(x) is not Tensor or is_jit_tracing():
            return False
        return x.is_cuda and x.numel() >= self._break_even(x)

    def _break_even(self, x: Tensor) -> float:
        """Return from how many elements on the GPU saves more time than the host loses.

        The suite ``converted`` of the benchmarks measures that, with the backward pass.
        """
        return 1 << 26


class _Conv(_Layer, nn.modules.conv._ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            pixels = self._reversed_padding_repeated_twice
            input, padding = functional.pad(input, pixels, self.padding_mode), 0
        function = getattr(_convolution, f"conv{len(self.kernel_size)}d")
        return function(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d` on `conv1d`."""


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d` on `conv2d`. Its arguments and its state are the same."""


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d` on `conv3d`."""


class _ConvTranspose(_Layer):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Any:
        rank, stride, padding = len(self.kernel_size), self.stride, self.padding
        extra = self._output_padding(
            input, output_size, stride, padding, self.kernel_size, rank, self.dilation
        )
        function = getattr(_convolution, f"conv_transpose{rank}d")
        tensors = input, self.weight, self.bias
        return function(*tensors, stride, padding, extra, self.groups, self.dilation)


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on `conv_transpose1d`."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on `conv_transpose2d`."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on `conv_transpose3d`."""


class GroupNorm(_Layer, nn.GroupNorm):
    """`torch.nn.GroupNorm`, except that a large input on a GPU keeps its channels last."""

    def _break_even(self, x: Tensor) -> float:
        # PyTorch leaves channels last here, and so the layers around it have to transpose too.
        return _LARGE_IMAGES if x.ndim > 3 and x.stride(1) == 1 else 1 << 26

    def forward(self, input: Tensor) -> Any:
        if not self._takes(input):
            return super().forward(input)
        arguments = input, self.num_groups, self.weight, self.bias, self.eps
        is_large = isinstance(input, Tensor) and input.numel() >= _LARGE_IMAGES
        return _norms.normalize_groups(*arguments, keeps_format=bool(is_large))


class LayerNorm(_Layer, nn.LayerNorm):
    """`torch.nn.LayerNorm` on `layer_norm`."""

    def _break_even(self, x: Tensor) -> float:
        return 1 << 26 if math.prod(self.normalized_shape) <= _SHORT_ROW else math.inf

    def forward(self, input: Tensor) -> Any:
        if not self._takes(input):
            return super().forward(input)
        return _norms.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class Upsample(_Layer, nn.Upsample):
    """`torch.nn.Upsample` on `interpolate`."""

    def _break_even(self, x: Tensor) -> float:
        return 1 << 26 if self.mode.startswith("nearest") else 1 << 24

    def forward(self, input: Tensor) -> Any:
        if not self._takes(input):
            return super().forward(input)
        settings = self.mode, self.align_corners, self.recompute_scale_factor
        return _interpolation.interpolate(input, self.size, self.scale_factor, *settings)


class MaxPool2d(_Layer, nn.MaxPool2d):
    """`torch.nn.MaxPool2d` on `max_pool2d`."""

    def _break_even(self, x: Tensor) -> float:
        return 1 << 27

    def forward(self, input: Tensor) -> Any:
        if not self._takes(input):
            return super().forward(input)
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return _pooling.max_pool2d(input, *window, self.ceil_mode, self.return_indices)


class AvgPool2d(_Layer, nn.AvgPool2d):
    """`torch.nn.AvgPool2d` on `avg_pool2d`."""

    def forward(self, input: Tensor) -> Any:
        if not self._takes(input):
            return super().forward(input)
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return _pooling.avg_pool2d(input, *window, self.count_include_pad, self.divisor_override)


# PyTorch runs these on cuDNN too, and from C++.
_CONVOLUTIONS = Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
_LAYERS = *_CONVOLUTIONS, GroupNorm, LayerNorm, Upsample, MaxPool2d, AvgPool2d
#: By the class of PyTorch that each replaces.
_REPLACEMENTS = {layer.__bases__[1]: layer for layer in _LAYERS}


def convert(model: _Model, *, everything: bool = False) -> _Model:
    """Swap a model's layers for dnnbind's where that is faster, in place, and return the model.

    Those are the norms, `Upsample` and the 2-D pools, for inputs on a GPU that are large enough to
    repay the host's time. Smaller ones go to PyTorch, call by call. Each layer stays the same
    object, with its parameters and hooks. Subclasses of PyTorch's layers are left alone.

    Args:
        model: Any module.
        everything: Swap the convolutions too, and let dnnbind take every input.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        layer = _REPLACEMENTS.get(type(module))
        if layer and (everything or layer not in _CONVOLUTIONS):
            module.__class__ = layer
            vars(module)["_takes_everything"] = everything
        elif everything and isinstance(module, _Layer):
            module._takes_everything = True
    return model
