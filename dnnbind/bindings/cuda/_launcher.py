"""The driver calls on the launch path, through bare ctypes: the quickest way that Python has."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cuda._api import driver, driver_error
from dnnbind.bindings.cuda._context import Context, HandleSlot
from dnnbind.bindings.cuda._driver import require_gpu

# CUlaunchConfig: the grid, the block, dynamic shared memory, the stream, and no attributes.
_CONFIG = struct.Struct("7IP16x")
_IntSlot = ctypes.c_int * 1


class KernelLauncher:
    """A kernel whose one parameter is a struct: pointers, then scalars, then `constants`.

    `scalars` is a `struct` format. Any further scalars of a call are ignored.
    """

    def __init__(
        self,
        module: Owner,
        context: Context,
        function: int,
        blocks: int,
        threads: int,
        pointers: int,
        scalars: str,
        constants: bytes,
    ) -> None:
        self._module = module  # which keeps the function loaded
        self._context = context
        self._function = ctypes.c_void_p(function)
        self._config = functools.partial(_CONFIG.pack, blocks, 1, 1, threads, 1, 1, 0)
        self._pack = struct.Struct(f"={pointers}Q{scalars}{len(constants)}s").pack
        self._scalars = slice(len(struct.unpack(scalars, bytes(struct.calcsize(scalars)))))
        self._constants = constants
        # A launch blocks if the queue is full, and must then not starve a host callback of the GIL.
        self._launch = driver.unchecked("cuLaunchKernelEx", keep_gil=False)

    def run(self, pointers: Sequence[int], stream: int, scalars: Sequence[Any]) -> None:
        """Queue the kernel. Nothing is shared between calls, so there is no lock."""
        context = self._context
        context.get_current(current := HandleSlot())
        if current[0] != context.handle:
            context.call(self.run, pointers, stream, scalars)
            return
        parameter = self._pack(*pointers, *scalars[self._scalars], self._constants)
        parameters = ctypes.byref(ctypes.c_char_p(parameter))
        while status := self._launch(self._config(stream), self._function, parameters, None):
            context.make_room_or_raise(driver_error(status, "cuLaunchKernelEx"))


class CaptureProbe:
    """``cuStreamIsCapturing`` for one stream. It knows its context, so none need be current."""

    def __init__(self, stream: int) -> None:
        self._stream = ctypes.c_void_p(stream)
        self._query = driver.unchecked("cuStreamIsCapturing", keep_gil=True)

    def is_capturing(self) -> bool:
        require_gpu()
        if status := self._query(self._stream, answer := _IntSlot()):
            raise driver_error(status, "cuStreamIsCapturing")
        return bool(answer[0])
