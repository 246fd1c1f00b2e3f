"""What an operation offers to the selector."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from dnnbind._backends.base import Run
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._backends.cuda.planning.launch_list import LaunchList
from dnnbind.errors import NativeError

_T = TypeVar("_T")


class Built(NamedTuple):
    """A candidate that is ready to run."""

    engine: str
    #: Its lines of `explain`.
    outline: tuple[str, ...]
    run: Run
    workspace_bytes: int
    launches: int
    #: The part of the workspace that cuDNN asks for.
    cudnn_workspace_bytes: int = 0
    #: How many of cuDNN's plans it holds.
    cudnn_plans: int = 0

    @classmethod
    def of(cls, launches: LaunchList, outline: str) -> Built:
        """Return what a finished list of launches makes."""
        route = (f"route: {outline}",)
        return cls(launches.engine, route, launches.bind(), launches.workspace_bytes, len(launches))

    @classmethod
    def counted(cls, launches: LaunchList) -> Built:
        """Like `of`, with the engine and the number of launches as the outline."""
        count = f"{len(launches)} {'launch' if len(launches) == 1 else 'launches'}"
        return cls.of(launches, f"{launches.engine}, in {count}")


class Candidate(abc.ABC):
    """A way to compute a problem that is not yet checked or built. `str` gives its engine."""

    @abc.abstractmethod
    def build(self, launches: LaunchList) -> Built | str:
        """Fill an empty list of launches; or return the reason to refuse this candidate."""

    @property
    def staging_bytes(self) -> int:
        """The room that its repacked tensors take."""
        return 0

    def declines(self, error: NativeError) -> bool:
        """Tell whether an error from running it means only that it cannot take the problem."""
        return False

    def substitutes(self, report: Report) -> Iterable[Candidate]:
        """Return what to try if it declines to run, and no other candidate fits its workspace."""
        return ()

    @property
    def key(self) -> str:
        """What tells it from the problem's other candidates, in any process."""
        return str(self)

    # The rest is for the tuner.

    @property
    def family(self) -> str:
        """What it shares with the candidates that might share a fault."""
        return type(self).__name__

    @property
    def group(self) -> Hashable:
        """Only the first few of a group are timed."""
        return self.family

    @property
    def is_slow_to_build(self) -> bool:
        """Only the first few such candidates are timed."""
        return False

    @property
    def is_last_resort(self) -> bool:
        """Such a candidate is timed only if all that its class built before are such too."""
        return False


class Choice(NamedTuple):
    """A candidate, and what it has built."""

    candidate: Candidate
    built: Built


class OnlyCandidate(Candidate):
    """The one way to compute a problem. It is neither refused nor tuned."""

    def __init__(self, build: Callable[[LaunchList], Built]) -> None:
        self._build = build

    def build(self, launches: LaunchList) -> Built:
        return self._build(launches)


class LazyList(Generic[_T]):
    """Can be iterated many times, and takes each item from its source only when that is needed."""

    def __init__(self, source: Iterable[_T]) -> None:
        self._source = iter(source)
        self._items: list[_T] = []

    def __iter__(self) -> Iterator[_T]:
        for position in itertools.count():
            if position == len(self._items):
                self._items += itertools.islice(self._source, 1)
            if position == len(self._items):
                return
            yield self._items[position]
