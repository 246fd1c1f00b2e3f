"""The driver calls on the launch path, through bare ctypes: the quickest way that Python has."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from dnnbind.bindings._library import pointer_argument
from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cuda._api import driver, driver_error
from dnnbind.bindings.cuda._context import Context
from dnnbind.bindings.cuda._driver import require_gpu

# CUlaunchConfig: the grid, the block, dynamic shared memory, the stream, and no attributes.
# The kernel's parameter follows it in the same buffer.
_STREAM_OFFSET, _CONFIG_BYTES = 32, 56
#: A buffer, and the arguments of ``cuLaunchKernelEx`` that point into it.
_Arguments = tuple[bytearray, Any, Any]
_IntSlot = ctypes.c_int * 1


@functools.cache
def _launch_function() -> Callable[..., int]:
    # A launch blocks if the queue is full, and must then not starve a host callback of the GIL.
    return driver.unchecked("cuLaunchKernelEx", keep_gil=False)


class KernelLauncher:
    """A kernel whose one parameter is a struct: pointers, then scalars, then `constants`.

    `grid` is the blocks, their threads and their dynamic shared memory. `scalars` is a `struct`
    format. Any further scalars of a call are ignored.
    """

    def __init__(
        self,
        module: Owner,
        context: Context,
        function: int,
        grid: tuple[int, int, int],
        pointers: int,
        scalars: str,
        constants: bytes,
    ) -> None:
        self._module = module  # which keeps the function loaded
        self._context = context
        self._function = pointer_argument(function)
        # What changes from call to call lies together: the stream, the pointers and the scalars.
        variable = struct.Struct(f"=Q16x{pointers}Q{scalars}")
        blocks, threads, shared_bytes = grid
        head = struct.pack("7I4x", blocks, 1, 1, threads, 1, 1, shared_bytes)
        self._image, self._write = head + bytes(variable.size) + constants, variable.pack_into
        self._scalars = slice(len(struct.unpack(scalars, bytes(struct.calcsize(scalars)))))
        #: A call takes its argument buffer from here, so that threads share none and need no lock.
        self._idle: list[_Arguments] = []
        self._launch = _launch_function()

    def run(self, pointers: tuple[int, ...], stream: int, scalars: tuple[Any, ...]) -> None:
        """Queue the kernel."""
        try:
            arguments = self._idle.pop()
        except IndexError:
            arguments = self._new_arguments()
        memory, config, parameters = arguments
        values = pointers + scalars[self._scalars] if scalars else pointers
        self._write(memory, _STREAM_OFFSET, stream, *values)
        status = self._launch(config, self._function, parameters, None)
        self._idle.append(arguments)
        if status:
            # A function belongs to its context, so the driver refuses it in any other.
            if self._context.is_current():
                self._context.make_room_or_raise(driver_error(status, "cuLaunchKernelEx"))
            self._context.call(self.run, pointers, stream, scalars)

    def _new_arguments(self) -> _Arguments:
        memory = bytearray(self._image)
        config = (ctypes.c_char * _CONFIG_BYTES).from_buffer(memory)
        parameter = ctypes.c_void_p(ctypes.addressof(config) + _CONFIG_BYTES)
        return memory, ctypes.byref(config), ctypes.byref(parameter)


class CaptureProbe:
    """``cuStreamIsCapturing`` for one stream. It knows its context, so none need be current."""

    def __init__(self, stream: int) -> None:
        self._stream = pointer_argument(stream)
        self._query = driver.unchecked("cuStreamIsCapturing", keep_gil=True)

    def is_capturing(self) -> bool:
        require_gpu()
        if status := self._query(self._stream, answer := _IntSlot()):
            raise driver_error(status, "cuStreamIsCapturing")
        return bool(answer[0])
