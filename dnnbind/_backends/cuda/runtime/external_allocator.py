"""Memory from a user's allocator, which may reuse it on one stream once its owner is dropped."""

from __future__ import annotations

import collections
from typing import Any

from dnnbind._backends.cuda.runtime.streams import is_being_captured
from dnnbind._core.arguments import integer
from dnnbind._core.buffer import Buffer, Queue
from dnnbind._core.options import Allocator
from dnnbind._core.spec import BLOCK_ALIGNMENT, Spec
from dnnbind._core.view import View

#: An owner, the queue that it was asked for, and the other queues that may still use its memory.
_Return = tuple[Any, Queue, set[Queue]]


class _Loan(Buffer):
    """Its finaliser calls no driver. Where streams must wait first, it passes the owner on."""

    __slots__ = ("_home", "_lender", "_returns")

    def __init__(self, queue: Queue, lender: Any, returns: collections.deque[_Return]) -> None:
        super().__init__(queue)
        self._home = queue
        self._lender = lender
        self._returns = returns

    def __del__(self) -> None:
        if others := {*self.users, *self.shared} - {self._home}:
            self._returns.append((self._lender, self._home, others))


class Loans:
    """What one GPU has from allocators."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._returns: collections.deque[_Return] = collections.deque()

    def allocate(self, spec: Spec, queue: Queue, allocator: Allocator) -> View:
        """Return memory for a spec that is not empty."""
        answer = allocator(spec.nbytes, self._index, queue.handle)
        if not isinstance(answer, tuple) or len(answer) != 2:
            raise TypeError(f"the allocator must return (ptr, owner), not {type(answer).__name__}")
        ptr = integer("the allocator's ptr", answer[0], 1)
        if ptr % BLOCK_ALIGNMENT:
            raise ValueError(f"the allocator's {ptr:#x} is not {BLOCK_ALIGNMENT}-byte aligned")
        return View(_Loan(queue, answer[1], self._returns), ptr, spec)

    def settle(self) -> None:
        """Drop the owners that finalisers passed on, each after its stream is made to wait."""
        for _ in range(len(self._returns)):
            try:
                _, home, others = entry = self._returns.popleft()
            except IndexError:  # another thread was quicker
                return
            try:
                if any(map(is_being_captured, (home, *others))):
                    self._returns.append(entry)
                    continue
                for other in others:
                    home.lasting().wait(other)
            except BaseException:
                self._returns.append(entry)
                raise
