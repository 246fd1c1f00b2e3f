"""Options, for the process and for a thread or task."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import io
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar, Unpack

from dnnbind._core.arguments import choice, flag, integer, stream_handle
from dnnbind._core.device import Device, DeviceLike

_T = TypeVar("_T")

#: ``allocate(nbytes, device_index, stream_ptr) -> (ptr, owner)``
Allocator = Callable[[int, int, int], tuple[int, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """The options that shape a plan. `Options` interns it, so a plan's key hashes its identity."""

    tf32: bool = False
    deterministic: bool = False
    engine: str = "auto"
    workspace_limit: int = 1 << 30
    autotune: bool = False

    @property
    def tunes(self) -> bool:
        return self.autotune and not self.deterministic


#: For copies and fills, which no option shapes.
DEFAULT_POLICY = Policy()
_interned = functools.lru_cache(256)(Policy)


class Settings(TypedDict, total=False):
    """The keywords of `options` and `configure`."""

    device: DeviceLike | None
    stream: Any
    tf32: bool
    deterministic: bool
    engine: str
    autotune: bool
    workspace_limit: int
    allocator: Allocator | None


def _stream(name: str, stream: Any) -> Any:
    stream_handle(stream)
    return stream


def _allocator(name: str, allocator: Any) -> Any:
    if allocator is not None and not callable(allocator):
        raise TypeError(
            f"{name} must be a function of (nbytes, device_index, stream_ptr) that returns "
            f"(ptr, owner), not {type(allocator).__name__}"
        )
    return allocator


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "device": lambda name, value: None if value is None else Device(value),
    "stream": _stream,
    "tf32": flag,
    "deterministic": flag,
    "engine": lambda name, value: choice(name, value, ("auto", "cudnn", "direct")),
    "autotune": flag,
    "workspace_limit": lambda name, value: integer(name, value, 0),
    "allocator": _allocator,
}


class _Defaults:
    """The process's settings. `configure` replaces the whole object, so readers need no lock."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.replaced = False


class Options:
    """The options in force: a context's own settings on top of the process's."""

    def __init__(self, own: dict[str, Any]) -> None:
        self.own = own
        self.defaults = _defaults
        merged = self.defaults.settings | own
        self.device: Device | None = merged.pop("device", None)
        self.stream: Any = merged.pop("stream", None)
        self.allocator: Allocator | None = merged.pop("allocator", None)
        #: Inside `capture`, `stream` is the private one, and takes all work whatever a call names.
        self.capturing = "capture" in merged
        self.stream = merged.pop("capture", self.stream)
        #: Inside `compile`, the capture is this `Trace`.
        self.trace: Any = merged.pop("trace", None)
        self.policy = _interned(**vars(DEFAULT_POLICY) | merged)

    @functools.cached_property
    def settings(self) -> Mapping[str, Any]:
        """Every option's value, as `options` takes it."""
        named = {"device": self.device, "stream": self.stream, "allocator": self.allocator}
        return types.MappingProxyType(named | vars(self.policy))


_defaults, _configuring = _Defaults({}), threading.RLock()
_local = contextvars.ContextVar("options", default=Options({}))  # noqa: B039 - it is never changed

#: `current_options` without a Python call. The result is stale if ``defaults.replaced`` is set.
peek_options = _local.get


def current_options() -> Options:
    """Return the options for the calling thread or task."""
    local = _local.get()
    if local.defaults is not _defaults:
        _local.set(local := Options(local.own))
    return local


def get_options() -> Mapping[str, Any]:
    """Return the value of every option, for this thread or task, in the form that `options` takes.

    It is cheap enough for every call of a layer. The result is read-only, and as long as it is the
    same object, no option has changed.

    >>> with db.options(tf32=True):
    ...     db.get_options()["tf32"]
    True
    """
    return current_options().settings


def _checked(settings: Settings) -> dict[str, Any]:
    if unknown := settings.keys() - _CHECKS.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](name, value) for name, value in settings.items()}


def configure(**settings: Unpack[Settings]) -> None:
    """Set options for the whole process. Takes the keywords of `options`, which overrides it."""
    global _defaults
    checked = _checked(settings)
    with _configuring:
        new = _Defaults(_defaults.settings | checked)
        _defaults.replaced, _defaults = True, new


def options(**settings: Unpack[Settings]) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Set options for this thread or task, inside a ``with`` block.

    ``as`` gives the value of every option there, to pass to `options` later or in another thread.

    Args:
        device: Where new tensors go, and where work on host arrays runs.
        stream: The stream for calls that name none.
        tf32: Allow TF32 for float32. Off by default.
        deterministic: Use only engines that give the same bits on every run. Off by default.
        engine: ``"auto"``, or ``"cudnn"`` or ``"direct"`` to force what runs a convolution or
            attention on a GPU. For `linear` it is only a preference.
        autotune: Time a new problem's candidates on a GPU, take the fastest, and remember it on
            disk. Off by default, and ignored under `deterministic`.
        workspace_limit: The most scratch memory that a plan may ask for; 1 GiB by default.
        allocator: Where GPU memory comes from, instead of dnnbind's pool. It is called as
            ``allocator(nbytes, device_index, stream_ptr)``, and returns an address that is a
            multiple of 256 and its owner, which is dropped once that stream may reuse the memory.

    >>> with db.options(device="cpu"):
    ...     db.zeros((2, 3)).device
    Device('cpu')
    """
    return _Scope(_checked(settings))


def call_in_capture(
    function: Callable[[], _T], stream: Any, device: Device, trace: Any = None
) -> _T:
    """Call `function` with all its work sent to a stream that is being captured."""
    with _Scope({"capture": stream, "device": device, "trace": trace}):
        return function()


class _Scope(io.IOBase, contextlib.ContextDecorator):
    """What `options` returns.

    An interrupt at the start of an ``__exit__`` written in Python would leave the options set for
    good. That of `io.IOBase` is written in C, and only calls ``close``, a built-in here.
    """

    closed = True  # or the collector would call ``close`` again

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def _recreate_cm(self) -> _Scope:
        return _Scope(self._settings)

    def __enter__(self) -> Any:
        if "close" in vars(self):
            raise RuntimeError("these options have been entered before; call options() again")
        outer = _local.get()
        inner = Options(outer.own | self._settings)
        try:
            vars(self)["close"] = functools.partial(_local.reset, _local.set(inner))
            return dict(inner.settings)
        except BaseException:
            _local.set(outer)
            raise
