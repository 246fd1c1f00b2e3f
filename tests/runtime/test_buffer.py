"""The rules of stream order, against a model of what each stream has waited for."""

import random
import types

import pytest

from dnnbind._core.buffer import Buffer
from dnnbind._core.stream import DeviceStream
from dnnbind._runtime.launch import launch


class ModelStream(DeviceStream):
    """`seen` holds the launches that are sure to be done before its next one starts."""

    handle, handle_is_valid, capturable = 0, True, False

    def __init__(self, device, handle_is_valid=True):
        self.device, self.handle_is_valid, self.seen = device, handle_is_valid, set()

    def _members(self):
        return self.device[1:] if self is self.all_streams() else [self]

    def wait(self, other):
        done = set().union(*(stream.seen for stream in other._members()))
        for stream in self._members():
            stream.seen |= done

    def all_streams(self):
        return self.device[0]

    synchronize = keep_alive = capture = None


@pytest.mark.parametrize("seed", range(200))
def test_every_call_follows_the_conflicting_calls_that_returned_before_it(seed):
    rng, device = random.Random(seed), []
    device.append(ModelStream(device, handle_is_valid=False))
    device += [ModelStream(device, rng.random() < 0.8) for _ in range(rng.choice([2, 3, 40]))]
    buffer, returned, waiting = Buffer(device[1]), {}, list(range(100))
    view, write_share = types.SimpleNamespace(buffer=buffer, ptr=0), rng.choice([0.02, 0.4])

    def let_other_threads_run(depth):
        while waiting and depth < 3 and rng.random() < 0.4:
            call(depth + 1)

    def call(depth):
        number, stream, writes = waiting.pop(), rng.choice(device[1:]), rng.random() < write_share
        conflicts = {other for other, wrote in returned.items() if wrote or writes}

        def run(*_):
            let_other_threads_run(depth)
            assert conflicts <= stream.seen
            stream.seen.add(number)
            let_other_threads_run(depth)

        operands = ([], [view]) if writes else ([view], [])
        launch(None, types.SimpleNamespace(run=run, workspace=None), stream, *operands)
        returned[number] = writes

    while waiting:
        call(0)
    release = ModelStream(device)
    for user in buffer.users:
        release.wait(user)
    assert release.seen == set(range(100))
