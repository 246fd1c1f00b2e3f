"""`Mat`."""

from __future__ import annotations

from typing import Any, Self

from dnnbind._core.arguments import integer
from dnnbind._core.device import CPU, Device, DeviceLike
from dnnbind._core.dtypes import Array, DType, as_dtype
from dnnbind._ops.logic import not_equal
from dnnbind._ops.reduce import max_argmax
from dnnbind._tensor import conversion, output
from dnnbind._tensor.creation import asarray, zeros
from dnnbind._tensor.foreign import Imported
from dnnbind._tensor.literals import is_literal
from dnnbind._tensor.pytorch import note_write
from dnnbind._tensor.tensor import Tensor, TensorBacked, as_operand, as_output

_DTYPES = ("uint8", "int16", "uint16", "int32", "float32", "float64")
_MAX_CHANNELS = 4


class Mat(TensorBacked):
    """An image of interleaved channels whose rows lie `step` elements apart, zeroed when made.

    It has 1 to 4 channels of uint8, int16, uint16, int32, float32 or float64. Operations and other
    libraries take it as a (rows, cols, channels) array.

    >>> m = db.Mat(4, 6, 3, step=32)
    >>> m.roi(1, 2, 4, 2)[0, 1, 2] = 255
    >>> m.at(1, 5, 2), m.is_continuous()
    (255, False)
    """

    __slots__ = ("__weakref__",)

    def __init__(
        self,
        rows: int,
        cols: int,
        channels: int = 1,
        *,
        dtype: Any = "uint8",
        step: int | None = None,
        device: DeviceLike | None = None,
        stream: Any = None,
    ) -> None:
        rows, cols = integer("rows", rows, 0), integer("cols", cols, 0)
        channels = integer("channels", channels, 1, _MAX_CHANNELS)
        step = cols * channels if step is None else integer("step", step, cols * channels)
        block = zeros((rows, step), dtype=_checked_dtype(dtype), device=device, stream=stream)
        self._tensor = Tensor(block._open().restride((rows, cols, channels), (step, channels, 1)))

    @classmethod
    def wrap(cls, array: Any) -> Self:
        """Borrow a (rows, cols) or (rows, cols, channels) array, with its pitch, on its own device.

        Raises:
            ValueError: Its rows are not runs of whole pixels, so it cannot be borrowed.
        """
        source = as_operand(array)
        if source.copied:
            error = TypeError if is_literal(array) else ValueError
            raise error(f"this {type(array).__name__} cannot be borrowed; wrap asarray(array)")
        view = conversion.converted(source, source.view.spec.device or CPU, None)
        spec = view.index((..., None)).spec if len(view.spec.shape) == 2 else view.spec
        if len(spec.shape) != 3 or not 1 <= spec.shape[2] <= _MAX_CHANNELS:
            raise ValueError(
                f"a Mat is (rows, cols) or (rows, cols, channels) with 1 to {_MAX_CHANNELS} "
                f"channels, not {view.spec.shape}"
            )
        _checked_dtype(spec.dtype)
        _, cols, channels = spec.shape
        strides = max(spec.strides[0], cols * channels), channels, 1
        if not spec.has_strides(strides):
            raise ValueError(
                f"a Mat's rows are runs of whole pixels, but shape {view.spec.shape} has strides "
                f"{view.spec.strides}; wrap asarray(array).contiguous()"
            )
        mat = cls.__new__(cls)
        mat._tensor = Tensor(view.restride(spec.shape, strides))
        return mat

    @classmethod
    def from_tensor(cls, t: Tensor, batch: int = 0) -> Self:
        """Return one image of an (N, C, H, W) tensor that lies channels last, as a view.

        >>> db.Mat.from_tensor(db.zeros((2, 3, 4, 5), layout="NHWC"), 1)  # doctest: +ELLIPSIS
        Mat(rows=4, cols=5, channels=3, dtype=float32, step=15, device=...)
        """
        source = as_operand(t).view
        if len(source.spec.shape) != 4:
            raise ValueError(f"t must be (N, C, H, W), not shape {source.spec.shape}")
        if source.spec.shape[1] > 1 and source.spec.strides[1] != 1 and source.spec.size:
            raise ValueError("t does not lie channels last; pass t.to(layout='NHWC')")
        own = asarray(t, device=source.spec.device or CPU, copy=False)
        return cls.wrap(own.nhwc()[integer("batch", batch)])

    # Attributes

    @property
    def rows(self) -> int:
        """The height."""
        return self._tensor.shape[0]

    @property
    def cols(self) -> int:
        """The width."""
        return self._tensor.shape[1]

    @property
    def channels(self) -> int:
        """The elements of one pixel."""
        return self._tensor.shape[2]

    @property
    def step(self) -> int:
        """The elements from the start of one row to the start of the next."""
        return self._tensor.strides[0]

    @property
    def dtype(self) -> DType:
        """The NumPy dtype."""
        return self._tensor.dtype

    @property
    def device(self) -> Device:
        """Where the memory is."""
        return self._tensor.device

    @property
    def ptr(self) -> int:
        """The address of the first pixel. Work through it is not ordered for you."""
        return self._tensor.ptr

    @property
    def tensor(self) -> Tensor:
        """The same memory as a (rows, cols, channels) tensor."""
        return self._tensor[...]

    @property
    def _reach(self) -> int:
        return self._tensor._reach

    def is_continuous(self) -> bool:
        """Tell whether no gap lies between the rows."""
        return self._tensor._open().spec.is_packed(False)

    def __repr__(self) -> str:
        names = "rows", "cols", "channels", "dtype", "step", "device"
        return f"Mat({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    # Regions and elements

    def roi(self, row_offset: int, row_count: int, col_offset: int, col_count: int) -> Self:
        """Return a rectangle that shares this memory. One that sticks out is a `ValueError`."""
        rows = _span("row", row_offset, row_count, self.rows)
        return self.wrap(self._tensor[rows, _span("col", col_offset, col_count, self.cols)])

    def at(self, r: int, c: int, ch: int = 0) -> Any:
        """Return one element as a Python number. On a GPU that waits."""
        return self._tensor[integer("r", r), integer("c", c), integer("ch", ch)].item()

    def __getitem__(self, key: Any) -> Any:
        """Index `tensor`. A single element comes back as a Python number."""
        part = self._tensor[key]
        return part if part.ndim else part.item()

    def __contains__(self, value: Any) -> bool:
        return value in self._tensor

    def __setitem__(self, key: Any, value: Any) -> None:
        self._tensor[key] = value

    # Copies

    def numpy(self, *, stream: Any = None) -> Array:
        """Return (rows, cols, channels): a view of host memory, or a download from the GPU."""
        return self._tensor.numpy(stream=stream)

    def to(self, device: DeviceLike, *, stream: Any = None) -> Self:
        """Return a continuous copy on another device; itself if it is there already."""
        moved = self._tensor.to(device, stream=stream)
        return self if moved is self._tensor else self.wrap(moved)

    def clone(self, *, stream: Any = None) -> Self:
        """Return a continuous copy."""
        return self.wrap(self._tensor.clone(stream=stream))

    def read(self, src: Any, *, stream: Any = None) -> None:
        """Fill this image from an array of its dtype.

        `src` is (rows, cols, channels); (rows, cols * channels); or flat, as a C++ buffer is.
        """
        source = self._as_pixels("src", as_operand(src, self.dtype))
        conversion.assign(self._tensor._open(), source, stream)

    def write(self, dst: Any, *, stream: Any = None) -> None:
        """Copy this image into a writable array of its dtype, and of a shape that `read` takes."""
        view = self._tensor._open()
        output.deliver(view, view.spec, self._as_pixels("dst", as_output(dst)), stream)
        note_write(dst)

    def _as_pixels(self, name: str, array: Imported) -> Imported:
        """Check an array to read or write, and see it as (rows, cols, channels)."""
        spec, shape = array.view.spec, self._tensor.shape
        shapes = shape, (self.rows, self.cols * self.channels), (self._tensor.size,)
        view = array.view.reshape(shape) if spec.shape in shapes else None
        if view is None:
            raise ValueError(
                f"{name} has shape {spec.shape}, but must have {' or '.join(map(str, shapes))}"
            )
        if spec.dtype != self.dtype:
            raise TypeError(
                f"{name} is {spec.dtype}, but the image is {self.dtype}; convert it first"
            )
        return array._replace(
            view=view, raw=array.raw and array.raw.reshape((*shape, spec.dtype.itemsize))
        )

    def equals(self, other: Any) -> bool:
        """Compare shape, dtype and values with any array on any device. NaN differs from itself."""
        mine, theirs = self._tensor, asarray(other, device=self.device)
        if theirs.ndim == 2:
            theirs = theirs[..., None]
        if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
            return False
        return not (mine.size and max_argmax(not_equal(mine, theirs).reshape(-1), 0)[0])

    # Other libraries

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._tensor.__array__(dtype, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._tensor.__dlpack__(**keywords)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._tensor.__cuda_array_interface__

    def __copy__(self) -> Self:
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).wrap, (self._tensor,)


def _checked_dtype(dtype: Any) -> DType:
    element = as_dtype(dtype)
    if element.name not in _DTYPES:
        raise TypeError(
            f"a Mat holds {', '.join(_DTYPES)}, not {element}; a Tensor holds any dtype, and "
            "converts it with .to(dtype='float32')"
        )
    return element


def _span(axis: str, offset: Any, count: Any, size: int) -> slice:
    start, length = integer(f"{axis}_offset", offset, 0), integer(f"{axis}_count", count, 0)
    if start + length > size:
        raise ValueError(f"{length} {axis}s from {axis} {start} on do not fit the image's {size}")
    return slice(start, start + length)
