"""Making tensors."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import Shape, flag
from dnnbind._core.device import CPU, DeviceLike
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.layout import Layout
from dnnbind._tensor.conversion import allocate, converted
from dnnbind._tensor.tensor import Tensor, as_operand


def asarray(
    obj: Any,
    *,
    dtype: Any = None,
    device: DeviceLike | None = None,
    copy: bool | None = None,
    stream: Any = None,
) -> Tensor:
    """Return anything array-like as a `Tensor`, copying only if it must.

    Tensors and GPU arrays stay on their device; other host data goes to `default_device`. Lists
    become float32, or int64 if they hold only integers. ``copy=True`` always copies, and
    ``copy=False`` raises `ValueError` where it would have to.

    >>> db.asarray([1.5, 2]).dtype
    dtype('float32')
    """
    element = None if dtype is None else as_dtype(dtype)
    copy = None if copy is None else flag("copy", copy)
    view = converted(as_operand(obj, element), device, element, None, copy, stream)
    return obj if isinstance(obj, Tensor) and view is obj._view else Tensor(view)


def from_dlpack(obj: Any) -> Tensor:
    """Return a view of an object that has ``__dlpack__``, on that object's device.

    Raises:
        BufferError: Its memory cannot be viewed, being unaligned, byte-swapped or lazily negated.
    """
    if not hasattr(obj, "__dlpack__"):
        raise TypeError(f"{type(obj).__name__} has no __dlpack__; use asarray")
    source = as_operand(obj)
    if source.copied:
        raise BufferError(f"this {type(obj).__name__} cannot be viewed; asarray copies it")
    return Tensor(converted(source, source.view.spec.device or CPU, None))


def empty(
    shape: Shape | int,
    *,
    dtype: Any = "float32",
    device: DeviceLike | None = None,
    layout: Layout | str | None = None,
    pinned: bool = False,
    stream: Any = None,
) -> Tensor:
    """Return an uninitialised tensor, row-major unless a `layout` is given.

    `pinned` asks for page-locked host memory, which GPUs copy faster. On a machine without a GPU
    it gives ordinary memory.

    >>> db.empty((1, 3, 4, 5), layout="NHWC").strides
    (60, 1, 15, 3)
    """
    return Tensor(allocate(shape, dtype, device, layout, pinned, stream))


def full(
    shape: Shape | int,
    value: Any,
    *,
    dtype: Any = "float32",
    device: DeviceLike | None = None,
    layout: Layout | str | None = None,
    pinned: bool = False,
    stream: Any = None,
) -> Tensor:
    """Return a tensor filled with `value`. Takes the keywords of `empty`."""
    return Tensor(allocate(shape, dtype, device, layout, pinned, stream)).fill(value, stream=stream)


def zeros(
    shape: Shape | int,
    *,
    dtype: Any = "float32",
    device: DeviceLike | None = None,
    layout: Layout | str | None = None,
    pinned: bool = False,
    stream: Any = None,
) -> Tensor:
    """Return a tensor of zeros. Takes the keywords of `empty`."""
    return full(shape, 0, dtype=dtype, device=device, layout=layout, pinned=pinned, stream=stream)
