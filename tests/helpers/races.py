"""A race detector for the mock driver: vector clocks over streams and events."""

import collections

from tests.helpers.mock_driver import OK, MockDriver

_HOST = "host"


class RaceDetectingDriver(MockDriver):
    """Lists in `races` the uses of one block that no event orders."""

    def __init__(self, *args):
        super().__init__(*args)
        #: For each stream, event and the host: how much of each stream's work precedes it.
        self._clocks = collections.defaultdict(collections.Counter)
        #: By block: the last write, and the reads since, each as {stream: tick}.
        self._accesses = collections.defaultdict(lambda: ({}, {}))
        self.races = []

    def cuEventRecord(self, event, stream):
        self._clocks[event] = self._clocks[stream].copy()
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        self._clocks[stream] |= self._clocks[event]
        return (OK,)

    def cuStreamSynchronize(self, stream):
        return self.cuStreamWaitEvent(_HOST, stream, 0)

    def touch(self, stream, reads, writes):
        if stream in self.capturing:
            return
        clock = self._clocks[stream]
        clock |= self._clocks[_HOST]
        clock[stream] += 1
        for block in {*reads, *writes}:
            write, readers = self._accesses[block]
            earlier = [*write.items(), *(readers.items() if block in writes else ())]
            self.races += [(block, stream, other) for other, tick in earlier if clock[other] < tick]
            if block in writes:
                self._accesses[block] = {stream: clock[stream]}, {}
            else:
                readers[stream] = clock[stream]
