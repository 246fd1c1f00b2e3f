"""The rules of stream order, against a model of what each stream has waited for."""

import random

import pytest

from dnnbind._core.buffer import Buffer, Queue, order_after, order_before


class ModelQueue(Queue):
    """`seen` holds the launches that are sure to be done before its next one starts."""

    handle, anchored = 0, True

    def __init__(self, device, anchored=True):
        self.device, self.anchored, self.seen = device, anchored, set()

    def _members(self):
        return self.device[1:] if self is self.everyone() else [self]

    def wait(self, other):
        done = set().union(*(queue.seen for queue in other._members()))
        for queue in self._members():
            queue.seen |= done

    def everyone(self):
        return self.device[0]

    synchronize = retain = recording = None


@pytest.mark.parametrize("seed", range(200))
def test_every_call_follows_the_conflicting_calls_that_returned_before_it(seed):
    rng, device = random.Random(seed), []
    device.append(ModelQueue(device, anchored=False))
    device += [ModelQueue(device, rng.random() < 0.8) for _ in range(rng.choice([2, 3, 40]))]
    buffer, returned = Buffer(device[1]), {}
    write_share = rng.choice([0.02, 0.4])

    def call(number):
        queue, writes = rng.choice(device[1:]), rng.random() < write_share
        accesses = ([], [buffer]) if writes else ([buffer], [])
        conflicts = {other for other, wrote in returned.items() if wrote or writes}
        ticket = order_before(queue, *accesses)
        yield True
        assert conflicts <= queue.seen
        queue.seen.add(number)
        yield True
        order_after(queue, *accesses, ticket)
        returned[number] = writes

    # Three threads, which may be interrupted on either side of a launch.
    waiting, running = [call(number) for number in range(100)], []
    while waiting or running:
        running += [waiting.pop()] if waiting and len(running) < 3 else []
        if not next(thread := rng.choice(running), False):
            running.remove(thread)
    release = ModelQueue(device)
    for user in buffer.users:
        release.wait(user)
    assert release.seen == set(range(100))
