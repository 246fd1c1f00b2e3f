"""cuRAND's default pseudo-random generator."""

from __future__ import annotations

import math
from typing import Any

from dnnbind._core.arguments import integer, real, stream_handle
from dnnbind._core.dtypes import FLOAT32, FLOAT64, DType, as_dtype
from dnnbind.bindings._library import create_handle
from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._capture import check_captured
from dnnbind.bindings.cuda._context import current_context
from dnnbind.bindings.cuda._driver import require_support
from dnnbind.bindings.cuda._memory import gpu_address, malloc
from dnnbind.bindings.curand import raw
from dnnbind.bindings.curand._library import cuda_major


class Generator(Owner):
    """A sequence of random numbers on the current GPU. One seed and one series of calls repeat it.

    It is the generator that C++ code gets as ``CURAND_RNG_PSEUDO_DEFAULT``. Only one thread may use
    it at a time.
    """

    _synchronizes = True

    def __init__(self, seed: int, stream: Any = None) -> None:
        seed = integer("seed", seed, 0, 2**64 - 1)
        self._context = current_context()
        require_support(self._context.properties, "cuRAND", cuda_major())
        self._pair = malloc(2 * FLOAT64.itemsize)
        ptr = create_handle(
            lambda out: raw.curandCreateGenerator(out, raw.CURAND_RNG_PSEUDO_DEFAULT)
        )
        self._own(ptr, self._context.bound(raw.curandDestroyGenerator))
        raw.curandSetPseudoRandomGeneratorSeed(ptr, seed)
        self.set_stream(stream)

    def set_stream(self, stream: Any) -> None:
        """Send later work to `stream`, and keep that alive. ``None`` is the default stream."""
        self._context.call(raw.curandSetStream, self.ptr, stream_handle(stream))
        self._stream = stream

    def uniform(self, memory: Any, n: int, dtype: Any = "float32") -> None:
        """Queue the writing of `n` float32 or float64 numbers from (0, 1]."""
        generator, (ptr, count, element) = self.ptr, _target(memory, n, dtype)
        single = element == FLOAT32
        generate = raw.curandGenerateUniform if single else raw.curandGenerateUniformDouble
        check_captured("this generator's work", stream_handle(self._stream))
        if count:
            self._context.call(generate, generator, ptr, count)

    def normal(
        self, memory: Any, n: int, dtype: Any = "float32", mean: float = 0, std: float = 1
    ) -> None:
        """Queue the writing of `n` normally distributed numbers. `n` may be odd."""
        generator, (ptr, count, element) = self.ptr, _target(memory, n, dtype)
        shape = real("mean", mean), real("std", std)
        if not (all(map(math.isfinite, shape)) and shape[1] >= 0):
            raise ValueError(
                f"mean and std must be finite and std at least 0, not {mean} and {std}"
            )
        single, width = element == FLOAT32, element.itemsize
        generate = raw.curandGenerateNormal if single else raw.curandGenerateNormalDouble
        check_captured("this generator's work", stream_handle(self._stream))
        # cuRAND writes aligned pairs. A number left over at either end comes from an extra pair.
        head = min(count, ptr // width % 2)
        body, tail = (count - head) // 2 * 2, (count - head) % 2
        if body:
            self._context.call(generate, generator, ptr + head * width, body, *shape)
        for position in [0] * head + [count - 1] * tail:
            self._context.call(generate, generator, self._pair.ptr, 2, *shape)
            copy = ptr + position * width, self._pair.ptr, width, stream_handle(self._stream)
            self._context.call(cu.cuMemcpyAsync, *copy)

    def close(self) -> None:
        """Release the generator now. Closing twice does nothing."""
        super().close()
        self._pair.close()


def _target(memory: Any, n: Any, dtype: Any) -> tuple[int, int, DType]:
    count, element = integer("n", n, 0, 2**63 - 1), as_dtype(dtype)
    if element not in (FLOAT32, FLOAT64):
        raise TypeError(f"dtype must be float32 or float64 for cuRAND, not {element}")
    return gpu_address("memory", memory, count * element.itemsize, element.itemsize), count, element
