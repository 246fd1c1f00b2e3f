"""The tensors of a classic call, and the checks that cuDNN leaves to its caller."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from dnnbind._core.arguments import Shape, real
from dnnbind._core.dtypes import FLOATS, DType
from dnnbind._core.spec import make_spec
from dnnbind.bindings._arguments import address, scalar
from dnnbind.bindings.cuda._memory import gpu_address
from dnnbind.bindings.cudnn._descriptors import (
    FilterDescriptor,
    TensorDescriptor,
    require_descriptor,
)
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._library import dtype_of


class Operand:
    """Memory, with what its descriptor says about it.

    Args:
        name: The memory's parameter.
        descriptor: Its descriptor.
        memory: Whatever the bindings call memory.
        dtypes: The names of those that the call takes.
        descriptor_name: The descriptor's parameter, if that is not `name` with a "d" appended.
    """

    def __init__(
        self,
        name: str,
        descriptor: TensorDescriptor,
        memory: Any,
        dtypes: Collection[str] = FLOATS,
        descriptor_name: str | None = None,
    ) -> None:
        self.name, self.descriptor_name = name, descriptor_name or f"{name}d"
        self._descriptor, self._memory = descriptor, memory
        require_descriptor(self.descriptor_name, descriptor, TensorDescriptor)
        kind, self.shape, strides = descriptor._read()
        self.dtype = dtype_of(kind)
        self.spec = make_spec(self.shape, strides, self.dtype, None)
        if self.dtype.name not in dtypes:
            raise TypeError(
                f"{self.descriptor_name} is {self.dtype}, but this call takes {', '.join(dtypes)}"
            )
        if self.spec.reach[0] < 0:
            raise ValueError(f"{self.descriptor_name} has a negative stride: {strides}")

    def require_dtype(self, dtype: DType, reason: str) -> None:
        """Raise unless the operand has `dtype`. `reason` ends the message."""
        if self.dtype != dtype:
            raise TypeError(f"{self.descriptor_name} is {self.dtype}, but must be {dtype} {reason}")

    def require_shape(self, shape: Shape, reason: str) -> None:
        """Raise unless the operand has `shape`. `reason` ends the message."""
        if self.shape != shape:
            raise ValueError(
                f"{self.descriptor_name} has shape {self.shape}, but must have {shape} {reason}"
            )

    def require_like(self, other: Operand, *, strides: bool = False) -> None:
        """Raise unless the operand has the dtype and shape of `other`, and if asked its strides."""
        reason = f"like {other.descriptor_name}"
        self.require_dtype(other.dtype, reason)
        self.require_shape(other.shape, reason)
        if strides and not self.spec.has_strides(other.spec.strides):
            raise ValueError(
                f"{self.descriptor_name} has strides {self.spec.strides}, but must have "
                f"{other.spec.strides} {reason}; transform_tensor changes a layout"
            )

    def require_channel_vector(self, other: Operand) -> None:
        """Raise unless the operand is packed, with one value for each channel of `other`."""
        _, channels, *spatial = other.shape
        shape = 1, channels, *[1] * len(spatial)
        self.require_shape(shape, f"for the channels of {other.descriptor_name}")
        self.require_row_major()

    def require_row_major(self, reason: str = "") -> None:
        """Raise unless the operand is packed, in the order of its axes."""
        if not self.spec.is_packed(channels_last=False):
            raise ValueError(
                f"{self.descriptor_name} has strides {self.spec.strides}, "
                f"but must be packed NCHW {reason}".rstrip()
            )

    def require_writable(self, *others: Operand, in_place: bool = False) -> None:
        """Raise if writing the operand would race with itself, or with the use of `others`.

        With `in_place`, the operand may be exactly one of them.
        """
        if self.spec.overlaps_itself:
            raise ValueError(f"{self.name} is written, but its strides {self.spec.strides} overlap")
        for other in others:
            if self._overlaps(other) and not (in_place and self.is_same(other)):
                remedy = "pass the very same tensor, or" if in_place else "pass"
                raise ValueError(f"{self.name} overlaps {other.name}; {remedy} separate memory")

    def is_same(self, other: Operand) -> bool:
        """Tell whether two operands of one shape have each element at the same address."""
        return not self._distance(other) and self.spec.has_strides(other.spec.strides)

    def _overlaps(self, other: Operand) -> bool:
        """Tensors with gaps may interleave, so only their first elements are compared."""
        if self.spec.is_dense and other.spec.is_dense:
            return -self.spec.nbytes < self._distance(other) < other.spec.nbytes
        return not self._distance(other)

    def _distance(self, other: Operand) -> int:
        return address(self._memory, self.name) - address(other._memory, other.name)

    @property
    def ptr(self) -> int:
        """The address, once the memory has proved to be on the GPU and large enough."""
        return pointer(self.name, self._descriptor, self._memory)

    @property
    def descriptor(self) -> TensorDescriptor:
        """The descriptor for cuDNN, whose kernels want four axes: (N, C, W) is (N, C, 1, W)."""
        if len(self.shape) > 3:
            return self._descriptor
        (n, c, w), (n_step, c_step, w_step) = self.shape, self.spec.strides
        strides = n_step, c_step, w * w_step, w_step
        return TensorDescriptor((n, c, 1, w), self.dtype, strides=strides)

    @property
    def arguments(self) -> tuple[TensorDescriptor, int]:
        """The descriptor and the address, as a C function takes them."""
        return self.descriptor, self.ptr


def pointer(name: str, descriptor: TensorDescriptor | FilterDescriptor, memory: Any) -> int:
    """Return the address of `memory`, which must be on the GPU and span its descriptor."""
    return gpu_address(name, memory, descriptor.nbytes, descriptor.dtype.itemsize)


def factors(dtype: DType, **named: float) -> list[Any]:
    """Return a pointer to each alpha or beta, in the type that goes with data of `dtype`."""
    return [scalar(real(name, value), dtype) for name, value in named.items()]


def checked(handle: Any) -> Handle:
    """Return `handle`, if it is cuDNN's."""
    if not isinstance(handle, Handle):
        raise TypeError(f"handle must be a cudnn.Handle, not {handle!r}; see Handle.borrow")
    return handle


def launch(handle: Any, function: Callable[..., Any], *args: Any) -> None:
    """Queue ``function(handle, *args)`` on the handle's stream."""
    checked(handle)._launch(function, *args)
