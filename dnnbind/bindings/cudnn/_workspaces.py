"""The scratch memory that a handle keeps for the plans that are given none.

Allocating in stream order would take milliseconds after each wait for the GPU, as the driver's pool
then gives its memory back.
"""

from __future__ import annotations

from dnnbind import errors
from dnnbind._core.arguments import LEGACY_STREAM
from dnnbind.bindings._library import answer_slot, pointer_argument
from dnnbind.bindings.cuda._context import Context
from dnnbind.bindings.cuda._launcher import CaptureProbe
from dnnbind.bindings.cuda._memory import Memory, malloc
from dnnbind.bindings.cudnn._loading import library

_PER_THREAD_STREAM = 2
_MAX_STREAMS = 8


class Workspaces:
    """One block for each of a handle's latest streams. Launches on one stream take turns."""

    def __init__(self, handle: int, context: Context) -> None:
        self._handle, self._context = pointer_argument(handle), context
        # A borrowed handle's owner may change its stream at any time.
        self._get_stream = library.unchecked("cudnnGetStream", keep_gil=False)
        self._slot, self._answer = answer_slot()
        #: Oldest first.
        self._blocks: dict[int, Memory] = {}
        self._probed: tuple[int, CaptureProbe] | None = None

    def stream(self) -> int:
        """Return the handle's stream."""
        if status := self._get_stream(self._handle, self._slot):
            raise errors._CUDNN.failure(status, "cudnnGetStream")
        return self._answer[0] or LEGACY_STREAM

    def address(self, nbytes: int) -> int | None:
        """Return room for a launch on the handle's stream; ``None`` if no kept block will do.

        A captured launch would outlive the block, and each thread has a stream of the same number.
        """
        stream = self.stream()
        if stream != LEGACY_STREAM:
            if not self._probed or self._probed[0] != stream:
                self._probed = stream, CaptureProbe(stream)
            if stream == _PER_THREAD_STREAM or self._probed[1].is_capturing():
                return None
        block = self._blocks.get(stream)
        if block is None or block.nbytes < nbytes:
            if block or len(self._blocks) == _MAX_STREAMS:
                self._blocks.pop(stream if block else next(iter(self._blocks))).close()
            block = self._blocks[stream] = self._context.call(malloc, nbytes)
        return block._ptr

    def close(self) -> None:
        """Free the blocks, which waits for the GPU."""
        while self._blocks:
            self._blocks.popitem()[1].close()
