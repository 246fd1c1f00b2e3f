"""`Tensor`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from dnnbind._backends import backend_for
from dnnbind._core.arguments import Shape, integer, integers
from dnnbind._core.buffer import Buffer
from dnnbind._core.capture import refuse_in_capture
from dnnbind._core.device import CPU, Device, DeviceLike
from dnnbind._core.dtypes import Array, DType, as_dtype, widen
from dnnbind._core.layout import Layout, layout_strides, resolve_shape
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, make_spec, packed_spec
from dnnbind._core.view import View
from dnnbind._runtime import transfer
from dnnbind._runtime.launch import choose_stream
from dnnbind._runtime.streams import Stream
from dnnbind._tensor import conversion, export, output, printing
from dnnbind._tensor.foreign import Imported, import_array
from dnnbind._tensor.operators import Equality, Operators
from dnnbind._tensor.pytorch import note_write


class Tensor(Operators):
    """A strided view of host or GPU memory. ``Tensor(data)`` views what `asarray` would.

    `shape` is always logical: (N, C, H, W) for four axes, however they lie in memory. Methods
    that take a `stream` queue their work on it; only uploads and downloads wait.

    >>> t = db.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> t.T[0].tolist()
    [1.0, 3.0]
    """

    __slots__ = ("__weakref__", "_lent", "_view")

    def __init__(self, data: Any) -> None:
        self._view: View | None = (
            data if type(data) is View else conversion.converted(as_operand(data), None, None)
        )

    @classmethod
    def alloc(
        cls,
        n: int,
        c: int,
        h: int,
        w: int,
        layout: Layout | str = Layout.NHWC,
        *,
        dtype: Any = "float32",
        device: DeviceLike | None = None,
        stream: Any = None,
    ) -> Self:
        """Return an uninitialised (n, c, h, w) tensor, channels last by default."""
        return cls(conversion.allocate((n, c, h, w), dtype, device, layout, False, stream))

    @classmethod
    def from_ptr(
        cls,
        ptr: int,
        shape: Shape,
        dtype: Any,
        *,
        device: DeviceLike,
        strides: Shape | None = None,
        owner: Any = None,
        stream: Any = None,
    ) -> Self:
        """Borrow memory. `owner` is kept alive; nothing is freed. `strides` count elements.

        The memory counts as last written on `stream`. Ordering it against other work that dnnbind
        does not see is up to the caller.
        """
        ptr, sizes, element = integer("ptr", ptr, 0), integers("shape", shape, 0), as_dtype(dtype)
        steps = layout_strides(sizes) if strides is None else integers("strides", strides)
        if len(steps) != len(sizes):
            raise ValueError(f"strides {steps} must have one entry per axis of shape {sizes}")
        if ptr % element.itemsize or not (ptr or 0 in sizes):
            raise ValueError(f"ptr {ptr:#x} is not a valid address for {element} data")
        backend = backend_for(Device(device))
        spec = make_spec(sizes, steps, element, backend.device, ptr % FULL_ALIGNMENT)
        return cls(View(Buffer(choose_stream(backend, stream), owner), ptr, spec))

    @classmethod
    def from_nhwc(
        cls, a: Any, *, dtype: Any = None, device: DeviceLike | None = None, stream: Any = None
    ) -> Self:
        """Take an (N, H, W, C) array as `asarray` does, and see it as (N, C, H, W).

        >>> db.Tensor.from_nhwc(np.zeros((1, 480, 640, 3), "uint8")).shape
        (1, 3, 480, 640)
        """
        element = None if dtype is None else as_dtype(dtype)
        source = as_operand(a, element)
        if len(shape := source.view.spec.shape) != 4:
            raise ValueError(f"from_nhwc takes (N, H, W, C), not {shape}; add axes with a[None]")
        source = source._replace(view=source.view.permute((0, 3, 1, 2), channels_last=True))
        return cls(conversion.converted(source, device, element, stream=stream))

    def nhwc(self) -> Tensor:
        """Return the view of an (N, C, H, W) tensor whose axes are (N, H, W, C)."""
        return Tensor(self._four_axes("nhwc()").permute((0, 2, 3, 1)))

    # What it is

    def _open(self) -> View:
        if self._view is None:
            raise ValueError("this tensor is closed")
        return self._view

    def _four_axes(self, what: str) -> View:
        if self.ndim != 4:
            raise ValueError(f"{what} needs an (N, C, H, W) tensor, not shape {self.shape}")
        return self._open()

    @property
    def shape(self) -> Shape:
        """The logical sizes."""
        return self._open().spec.shape

    @property
    def strides(self) -> Shape:
        """The steps between neighbours along each axis, in elements."""
        return self._open().spec.strides

    @property
    def dtype(self) -> DType:
        """The NumPy dtype."""
        return self._open().spec.dtype

    @property
    def device(self) -> Device:
        """Where the memory is."""
        return self._open().spec.device or CPU

    @property
    def stream(self) -> Stream:
        """The stream that last wrote the memory, on which work goes on by default."""
        return Stream._of(backend_for(self.device), self._open().buffer.users[0])

    @property
    def layout(self) -> Layout | None:
        """The layout in which it is packed; ``None`` with gaps, another order or another rank."""
        return self._open().spec.layout

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._open().spec.size

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all elements, without gaps."""
        return self._open().spec.nbytes

    @property
    def ptr(self) -> int:
        """The address of the first element. Work through it is not ordered for you."""
        view = self._open()
        view.buffer.require_memory()
        return view.ptr

    @property
    def is_gpu(self) -> bool:
        """Whether the memory is on a GPU."""
        return self._open().spec.on_gpu

    @property
    def is_pinned(self) -> bool:
        """Whether the memory is known to be page-locked host memory."""
        return self._open().buffer.pinned

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._view is None

    @property
    def n(self) -> int:
        """The batch size of an (N, C, H, W) tensor."""
        return self._four_axes("n").spec.shape[0]

    @property
    def c(self) -> int:
        """The channels of an (N, C, H, W) tensor."""
        return self._four_axes("c").spec.shape[1]

    @property
    def h(self) -> int:
        """The height of an (N, C, H, W) tensor."""
        return self._four_axes("h").spec.shape[2]

    @property
    def w(self) -> int:
        """The width of an (N, C, H, W) tensor."""
        return self._four_axes("w").spec.shape[3]

    @property
    def _reach(self) -> int:
        """The bytes from `ptr` to the end of the last element, for the bindings' checks."""
        return self._open().spec.reach[1]

    def __repr__(self) -> str:
        if self._view is None:
            return "Tensor(closed)"
        order = f"layout={self.layout}" if self.layout else f"strides={self.strides}"
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self.device}, {order})"

    # Reading it

    def numpy(self, *, stream: Any = None) -> Array:
        """Return a NumPy view of host memory, or a download from the GPU."""
        refuse_in_capture("reading a tensor's values")
        return conversion.converted(Imported(self._open()), CPU, None, stream=stream).numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.is_gpu and copy is False:
            raise ValueError(f"copy=False, but NumPy can only have a copy of data on {self.device}")
        return np.array(self.numpy(), dtype, copy=None if self.is_gpu else copy)

    def item(self) -> Any:
        """Return the only element as a Python number."""
        if self.size != 1:
            raise ValueError(f"only a tensor of one element is a number, not shape {self.shape}")
        return self.numpy().item()

    def tolist(self) -> Any:
        """Return the values as nested lists."""
        return self.numpy().tolist()

    def format(self, fmt: str = "%g") -> str:
        """Return every value in nested brackets, each written by the ``%`` format `fmt`.

        >>> print(db.asarray([[1.0, 2.5], [3.0, 4.0]]).format("%.1f"))
        [[1.0 2.5]
         [3.0 4.0]]
        """
        return printing.nested(self.numpy(), fmt)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __contains__(self, value: Any) -> bool:
        return np.asarray(value) in widen(self.numpy())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    # Copies

    def to(
        self,
        device: DeviceLike | None = None,
        *,
        dtype: Any = None,
        layout: Layout | str | None = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Return the tensor on another device, in another dtype or layout; itself if it is so.

        To an integer type, values are rounded half to even and saturate, and NaN gives 0. To
        float8 they are too, infinities included, but NaN stays NaN. `out` receives the values
        instead of a new tensor, and is returned.

        >>> db.asarray([-400, 300, 2.5]).to(dtype="uint8").tolist()
        [0, 255, 2]
        """
        view, element = self._open(), None if dtype is None else as_dtype(dtype)
        if out is not None:
            return _deliver(
                view, conversion.target_spec(view.spec, device, element, layout), out, stream
            )
        result = conversion.converted(Imported(view), device, element, layout, stream=stream)
        return self if result is view else Tensor(result)

    def clone(self, *, out: Any = None, stream: Any = None) -> Any:
        """Return a copy without gaps, in the same memory order; or fill and return `out`."""
        view = self._open()
        if out is not None:
            return _deliver(view, view.spec, out, stream)
        return Tensor(transfer.clone(view, view.spec.packed(self.device), stream))

    def contiguous(self, *, stream: Any = None) -> Tensor:
        """Return the tensor in row-major order without gaps; itself if it is so."""
        view, spec = self._open(), packed_spec(self.shape, self.dtype, self.device)
        if not view.spec.is_packed(False):
            return Tensor(transfer.clone(view, spec, stream))
        if view.spec.channels_last:  # it fits both orders
            return Tensor(view.restride(spec.shape, spec.strides, 0, False))
        return self

    # Views

    def __getitem__(self, key: Any) -> Tensor:
        return Tensor(self._open().index(key))

    def permute(self, *axes: Any) -> Tensor:
        """Return the view whose axis ``i`` is this tensor's ``axes[i]``."""
        return Tensor(self._open().permute(integers("axes", axes[0] if len(axes) == 1 else axes)))

    @property
    def T(self) -> Tensor:  # noqa: N802 - NumPy's name
        """The view with the axes reversed."""
        return self.permute(range(self.ndim - 1, -1, -1))

    def reshape(self, *shape: Any, stream: Any = None) -> Tensor:
        """Regroup the elements in row-major order: as a view if possible. One size may be -1."""
        sizes = resolve_shape(integers("shape", shape[0] if len(shape) == 1 else shape), self.size)
        if sizes == self.shape:
            return self[...]
        view = self._open().reshape(sizes)
        return Tensor(view) if view else self.contiguous(stream=stream).reshape(sizes)

    # Writing it

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].fill(value)

    def fill(self, value: Any, *, stream: Any = None) -> Self:
        """Write a number or an array, broadcast and converted as by `to`. Returns this tensor."""
        conversion.assign(self._open(), as_operand(value, self.dtype), stream)
        return self

    def close(self) -> None:
        """Let go of the memory now. Views and exports keep it alive; this tensor is unusable."""
        self._view = None

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Other libraries

    def __dlpack_device__(self) -> tuple[int, int]:
        return export.dlpack_device(self._open())

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return export.to_dlpack(self._open(), stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self.is_gpu:
            raise AttributeError("a tensor on the CPU has no __cuda_array_interface__")
        # The consumer holds this object and nothing else, so `close` must not free the memory.
        self._lent = self._open()
        return export.cuda_array_interface(self._lent)

    def __reduce__(self) -> tuple[Any, ...]:
        refuse_in_capture("pickling a tensor")
        spec = self._open().spec.packed(CPU)
        block = transfer.clone(self._open(), spec).restride((spec.size,), (1,))
        layout = spec.shape, spec.strides, spec.channels_last
        return _restore_v1, (block.numpy().tobytes(), spec.dtype.name, *layout, str(self.device))


class TensorBacked(Equality):
    """An object that stands for a tensor wherever an array is taken."""

    __slots__ = ("_tensor",)
    _tensor: Tensor

    def _compares_with(self, other: Any) -> bool:
        """NumPy and its like read this object themselves, and return their own arrays."""
        return not (isinstance(other, np.generic) or hasattr(other, "__array_ufunc__"))


def as_operand(obj: Any, dtype: DType | None = None) -> Imported:
    """View a tensor or any other array. `dtype` applies to Python numbers and lists alone."""
    tensor = obj._tensor if isinstance(obj, TensorBacked) else obj
    return Imported(tensor._open()) if isinstance(tensor, Tensor) else import_array(obj, dtype)


def as_output(out: Any) -> Imported:
    """View an ``out=`` argument, and check that it can be written."""
    imported = as_operand(out)
    output.check_reachable(out, imported)
    return imported


def _deliver(src: View, result: Spec, out: Any, stream: Any) -> Any:
    output.deliver(src, result, as_output(out), stream)
    note_write(out)
    return out


def _restore_v1(
    data: bytes, dtype: str, shape: Shape, strides: Shape, channels_last: bool, device: str
) -> Tensor:
    """Rebuild a pickled tensor. Stored pickles name this function: never move or change it."""
    block = import_array(np.frombuffer(data, as_dtype(dtype))).view
    view = block.restride(shape, strides, 0, channels_last)
    return Tensor(transfer.clone(view, view.spec.packed(Device(device))))
