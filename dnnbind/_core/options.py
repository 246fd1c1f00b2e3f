"""Options, for the process and for a thread or task."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypedDict, Unpack

from dnnbind._core.arguments import choice, flag, integer, stream_handle
from dnnbind._core.device import Device, DeviceLike


class Policy(NamedTuple):
    """The options that shape a plan."""

    tf32: bool = False
    deterministic: bool = False
    engine: str = "auto"
    workspace_limit: int = 1 << 30


class Settings(TypedDict, total=False):
    """The keywords of `options` and `configure`."""

    device: DeviceLike | None
    stream: Any
    tf32: bool
    deterministic: bool
    engine: str
    workspace_limit: int


def _stream(name: str, stream: Any) -> Any:
    stream_handle(stream)
    return stream


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "device": lambda name, value: None if value is None else Device(value),
    "stream": _stream,
    "tf32": flag,
    "deterministic": flag,
    "engine": lambda name, value: choice(name, value, ("auto", "cudnn", "direct")),
    "workspace_limit": lambda name, value: integer(name, value, 0),
}


class Options:
    """The options in force: a context's own settings on top of the process's."""

    def __init__(self, own: dict[str, Any], base: Options | None = None) -> None:
        self.own = own
        self.base = base
        merged = (base.own if base else {}) | own
        self.device: Device | None = merged.pop("device", None)
        self.stream: Any = merged.pop("stream", None)
        self.policy = Policy(**merged)


_process = Options({})
_local: contextvars.ContextVar[Options | None] = contextvars.ContextVar("options", default=None)


def current_options() -> Options:
    """Return the options for the calling thread or task."""
    local = _local.get()
    if local is None:
        return _process
    if local.base is not _process:
        _local.set(local := Options(local.own, _process))
    return local


def _checked(settings: Settings) -> dict[str, Any]:
    if unknown := settings.keys() - _CHECKS.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](name, value) for name, value in settings.items()}


def configure(**settings: Unpack[Settings]) -> None:
    """Set options for the whole process. Takes the keywords of `options`, which overrides it."""
    global _process  # noqa: PLW0603 - replaced whole, so that readers need no lock
    _process = Options(_process.own | _checked(settings))


def options(**settings: Unpack[Settings]) -> contextlib.AbstractContextManager[None]:
    """Set options for this thread or task, inside a ``with`` block.

    Args:
        device: Where new tensors go, and where work on host arrays runs.
        stream: The stream for calls that name none.
        tf32: Allow TF32 for float32. Off by default.
        deterministic: Use only engines that give the same bits on every run. Off by default.
        engine: ``"auto"``, or ``"cudnn"`` or ``"direct"`` to force a GPU convolution's route.
        workspace_limit: The most scratch memory that a plan may ask for; 1 GiB by default.

    >>> with db.options(device="cpu"):
    ...     db.zeros((2, 3)).device
    Device('cpu')
    """
    return _scope(_checked(settings))


@contextlib.contextmanager
def _scope(settings: dict[str, Any]) -> Iterator[None]:
    outer = _local.get()
    token = _local.set(Options((outer.own if outer else {}) | settings, _process))
    try:
        yield
    finally:
        _local.reset(token)
