"""`filter2d`."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import choice
from dnnbind._core.dtypes import BOOL, DType, as_dtype
from dnnbind._core.geometry import Geometry
from dnnbind._core.problems.conv import Direction, ImageProblem, as_batch
from dnnbind._core.problems.filter import BORDERS
from dnnbind._core.spec import Spec, check_size, packed_spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import OWN, Operation
from dnnbind._ops.checks import border_value

_PIXELS = ("uint8", "uint16", "int16", "float32", "float64")


def filter2d(
    image: Any,
    kernel: Any,
    *,
    border: str = "reflect101",
    value: float = 0,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Correlate an image with a kernel, and return a `Tensor` of the image's size.

    The kernel is anchored at ``(R // 2, S // 2)``. The sums are taken in float32, or in float64 for
    such an image. A large kernel that is separable costs only R + S multiply-adds. On a GPU the
    work is queued and the call returns; but a host array is uploaded, which waits.

    Args:
        image: An (H, W) or (H, W, C) array or a `Mat`, of uint8, uint16, int16, float32 or
            float64.
        kernel: (R, S) to filter each channel, or (K, C, R, S) to mix them into K. Any real dtype
            but float8.
        border: What lies beyond the row ``abcd``: ``"reflect101"`` (``dcb|abcd|cba``),
            ``"reflect"`` (``cba|abcd|dcb``), ``"replicate"`` (``aaa|abcd|ddd``), ``"wrap"``
            (``bcd|abcd|abc``) or ``"constant"``.
        value: What lies beyond a constant border. It is not rounded to the image's dtype.
        dtype: The result's, by default the image's. Integers round half to even and saturate.
        out: Any writable array, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.filter2d(np.array([[10, 20, 200]], "uint8"), [[1, 0, 0.5]], border="wrap").tolist()
    [[210, 110, 25]]
    """
    border, dtype = choice("border", border, BORDERS), None if dtype is None else as_dtype(dtype)
    arguments = border, border_value("value", value, border), dtype
    return dispatch(_FILTER2D, (image, kernel), arguments, (), out, stream)


def _describe(
    image: Spec, kernel: Spec, border: str, value: float, wanted: DType | None
) -> ImageProblem:
    dtype = image.dtype if wanted is None else wanted
    _check(image, kernel, dtype)
    x, groups = as_batch(image), 1
    if len(kernel.shape) == 2:
        groups = max(x.shape[1], 1)
        kernel = kernel.broadcast((x.shape[1], 1, *kernel.shape))
    elif kernel.shape[1] != x.shape[1]:
        raise ValueError(
            f"the image has {x.shape[1]} channels, but a kernel of shape {kernel.shape} takes "
            f"{kernel.shape[1]}; pass (K, {x.shape[1]}, R, S), or (R, S) to filter each channel"
        )
    is_flat = len(image.shape) == 2 and kernel.shape[0] == 1
    shape = image.shape if is_flat else (*image.shape[:2], kernel.shape[0])
    check_size("a result of shape", shape, dtype)
    pixels = image if len(shape) == len(image.shape) else packed_spec(shape, dtype, None)
    padding = tuple((taps // 2, (taps - 1) // 2) for taps in kernel.shape[2:])
    geometry = Geometry((1, 1), padding, (1, 1), groups, flip=False)
    y = as_batch(pixels.packed(image.device, dtype, shape))
    return ImageProblem(
        Direction.FORWARD, x, kernel, y, geometry, border=border, value=value, is_flat=is_flat
    )


def _check(image: Spec, kernel: Spec, dtype: DType) -> None:
    if len(image.shape) not in (2, 3):
        raise ValueError(
            f"image must be (H, W) or (H, W, C), not shape {image.shape}; conv2d takes batches"
        )
    if len(kernel.shape) not in (2, 4):
        raise ValueError(
            f"kernel must be (R, S) or (K, C, R, S), not shape {kernel.shape}; a row is (1, S)"
        )
    if 0 in kernel.shape[-2:]:
        raise ValueError(f"kernel has shape {kernel.shape}, but needs at least one row and column")
    if image.dtype.name not in _PIXELS:
        raise TypeError(
            f"image is {image.dtype}, but filter2d takes {', '.join(_PIXELS)}; "
            "convert it with asarray(image, dtype='float32')"
        )
    if dtype == BOOL:
        raise TypeError("dtype must be an integer or a float type, not bool")


_FILTER2D = Operation("filter2d", _describe, {"image": OWN, "kernel": OWN})
