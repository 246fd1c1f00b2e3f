"""The linear filters of `scipy.ndimage`, with SciPy's signatures, on any array and either device.

They return a `Tensor`, or `output` if that is an array. An integer result rounds half to even and
saturates, once, at the end.
"""

import typing as _typing

from dnnbind._ops.ndimage.correlation import convolve, convolve1d, correlate, correlate1d
from dnnbind._ops.ndimage.differences import laplace, prewitt, sobel
from dnnbind._ops.ndimage.gaussian import gaussian_filter, gaussian_filter1d, gaussian_laplace
from dnnbind._ops.ndimage.uniform import uniform_filter, uniform_filter1d

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_laplace",
    "laplace",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> _typing.NoReturn:
        raise AttributeError(
            f"module 'dnnbind.ndimage' has no attribute {name!r}; of SciPy's filters it has "
            + ", ".join(__all__)
        )
