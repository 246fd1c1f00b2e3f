"""`compile`, and the function that it returns."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, NamedTuple, overload

from dnnbind._backends import backend_for
from dnnbind._backends.base import Backend
from dnnbind._compiler import structure
from dnnbind._compiler.arenas import Arenas
from dnnbind._compiler.build import Compilation, Pass, Settings, build
from dnnbind._compiler.constants import ConstantPool
from dnnbind._compiler.externals import written_state
from dnnbind._compiler.passes import PASSES
from dnnbind._compiler.structure import Skeleton
from dnnbind._compiler.trace import inline, trace
from dnnbind._compiler.tracer import Tracer
from dnnbind._core.arguments import flag
from dnnbind._core.bounded_cache import BoundedCache
from dnnbind._core.device import Device, devices_in
from dnnbind._core.options import current_options
from dnnbind._core.spec import FULL_ALIGNMENT
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._dispatch.operands import common_device
from dnnbind._runtime.devices import default_device
from dnnbind._runtime.launch import choose_stream
from dnnbind._tensor.foreign import Imported
from dnnbind._tensor.pytorch import note_write
from dnnbind._tensor.tensor import Tensor, as_operand
from dnnbind.bindings._owner import release_dropped
from dnnbind.errors import NotSupportedError

# A ResNet-50's program holds about 3 MiB, most of it in cuDNN.
_MAX_PROGRAMS, _MAX_BYTES = 512, 1 << 30


@overload
def compile(
    fn: Callable[..., Any], /, *, freeze: bool = False, fold: bool = False, cuda_graph: bool = True
) -> Compiled: ...
@overload
def compile(
    *, freeze: bool = False, fold: bool = False, cuda_graph: bool = True
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    freeze: bool = False,
    fold: bool = False,
    cuda_graph: bool = True,
) -> Any:
    """Return a function that gives the results of `fn` in fewer launches. It is a decorator too.

    `fn` is traced once for each set of its arrays' shapes, strides and dtypes, and of its other,
    hashable arguments. Arrays may come in tuples, lists and dicts, both ways. A call returns new
    tensors, and repeats all writes to arguments and other arrays. Python's side effects are not
    repeated. Any thread may call it, on any stream.

    Args:
        fn: Any function of dnnbind's operations. Arrays that it closes over are read at each call.
        freeze: Copy those that it never writes at the first call instead, and fold and repack them.
        fold: Fold and repack them without freezing: anew at each call, which reads them all.
        cuda_graph: Replay the launches as a CUDA graph. While that is captured, in the second call,
            another library's wait for the whole GPU on another thread fails.

    Raises:
        NotSupportedError: At the first call, `fn` reads a value, waits, or does work that cannot be
            traced. The error names the line.

    >>> fast = db.compile(lambda x: db.maximum(2 * x - 1, 0))
    >>> x = db.asarray([0.0, 2.0])
    >>> fast(x).tolist(), fast.launches(x)
    ([0.0, 3.0], 1)
    """
    if fn is None:
        return functools.partial(compile, freeze=freeze, fold=fold, cuda_graph=cuda_graph)
    return Compiled(fn, freeze=freeze, fold=fold, cuda_graph=cuda_graph)


class _Call(NamedTuple):
    """A call's arguments, taken apart."""

    skeleton: Skeleton
    arrays: list[Any]
    imported: list[Imported]
    views: list[View]
    stream: Any


class Compiled:
    """A function and its programs. Made by `compile`.

    A call, like each of the methods, takes the function's arguments. It also takes `stream`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        freeze: bool = False,
        fold: bool = False,
        cuda_graph: bool = True,
        _passes: Sequence[Pass] = PASSES,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"compile takes a function first, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        flags = flag("freeze", freeze), flag("cuda_graph", cuda_graph), flag("fold", fold)
        self._settings = Settings(fn, *flags, _passes)
        self._compilations: BoundedCache[Compilation]
        self._compilations = BoundedCache(_MAX_PROGRAMS, _MAX_BYTES, lambda each: each.nbytes)
        self._constants = ConstantPool()
        self._arenas: dict[Device, Arenas] = {}
        self._compiling = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the program for such arguments, which is compiled first if there is none."""
        options = current_options()
        call = self._take_apart(args, kwargs)
        if options.trace:
            return inline(options.trace, self._settings.fn, call.skeleton, call.views)
        compilation, sources = self._find(call)
        program = compilation.program
        stream, arenas = _stream_for(program.backend, call), self._arenas[program.backend.device]
        written_arguments = compilation.sources.written_arguments
        for position in written_arguments:
            _check_writable(position, call.imported[position])

        results = program.run(sources, stream, options.allocator, arenas)

        for position in written_arguments:
            call.imported[position].write_back(stream)
            note_write(call.arrays[position])
        tensors = map(Tensor, results[compilation.first_returned :])
        return structure.unflatten(compilation.returned, tensors)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Return a table of the launches and their fusions, what was refused, and the memory."""
        return self._find(self._take_apart(args, kwargs))[0].explain()

    def launches(self, /, *args: Any, **kwargs: Any) -> int:
        """Return the number of kernel launches and library calls that a call makes."""
        steps = self._find(self._take_apart(args, kwargs))[0].program.steps
        return sum(step.executable.launches for step in steps)

    def memory_bytes(self, /, *args: Any, **kwargs: Any) -> int:
        """Return the scratch memory of a call, which holds neither its results nor any weights."""
        return self._find(self._take_apart(args, kwargs))[0].program.memory_bytes

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Each object gets its own programs for a method, which go when the object does."""
        if instance is None:
            return self
        fn, settings = self._settings.fn, self._settings[1:]
        method = vars(instance).get(name := f"_compiled_{self._settings.title}_{id(self)}")
        if getattr(method and method.__wrapped__, "__self__", None) is not instance:  # or a copy's
            method = _compiled(MethodType(fn, instance), *settings)
            vars(instance)[name] = method
        return method

    def __repr__(self) -> str:
        return f"<Compiled {self._settings.title}, with {len(self._compilations)} programs>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no programs yet."""
        return _compiled, tuple(self._settings[:4])

    @functools.cached_property
    def _takes_stream(self) -> bool:
        return "stream" in inspect.signature(self._settings.fn).parameters

    def _take_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        stream = None
        if "stream" in kwargs:  # all of a trace's work goes to the call's stream anyway
            stream = kwargs.pop("stream")
            kwargs |= {"stream": None} if self._takes_stream else {}
        arrays: list[Any] = []
        skeleton = structure.flatten((args, kwargs), arrays)
        imported = list(map(as_operand, arrays))
        return _Call(skeleton, arrays, imported, [each.view for each in imported], stream)

    def _find(self, call: _Call) -> tuple[Compilation, list[View]]:
        """Return the compilation for a call, and its sources."""
        # The alignment of a slice depends on more of the address than a spec holds.
        specs = tuple([(view.spec, view.ptr % FULL_ALIGNMENT) for view in call.views])
        home = None if any(view.spec.device for view in call.views) else default_device()
        key: Hashable = call.skeleton, specs, current_options().policy, home
        while True:
            try:
                compilation = self._compilations.get(key)
            except TypeError:
                structure.check_hashable(call.skeleton)
                raise
            compilation = compilation or self._compile(key, call)
            sources = compilation.sources.of(call.views)
            if compilation.aliasing is None:
                return compilation, sources
            if (pattern := compilation.sources.aliasing(sources)) == compilation.aliasing:
                return compilation, sources
            key = key, pattern  # written arrays overlap otherwise than in that trace

    def _compile(self, key: Hashable, call: _Call) -> Compilation:
        with self._compiling:
            if known := self._compilations.get(key):  # another thread was quicker
                return known
            backend, traced = self._trace(call)
            if self._settings.freeze:
                self._constants.thaw(written_state(traced[0].externals), self._compilations.clear)
            stream, settings = _stream_for(backend, call), self._settings
            compilation = build(settings, backend, traced, call.views, stream, self._constants)
            self._arenas.setdefault(backend.device, Arenas(backend.device))
            if not stream.capture():
                self._compilations.add(key, compilation)
            release_dropped()  # what was evicted
            return compilation

    def _trace(self, call: _Call) -> tuple[Backend, tuple[Tracer, Skeleton]]:
        """Host arrays go to the default device, unless the function's own tensors are elsewhere."""
        device = common_device({f"array {i}": view.spec for i, view in enumerate(call.views)})
        backend = backend_for(device or default_device())
        try:
            return backend, trace(self._settings.fn, backend, call.skeleton, call.views)
        except (ValueError, NotSupportedError) as error:
            if device or len(others := set(devices_in(error)) - {backend.device}) != 1:
                raise
        backend = backend_for(others.pop())
        return backend, trace(self._settings.fn, backend, call.skeleton, call.views)


def _compiled(
    fn: Callable[..., Any],
    freeze: bool,
    cuda_graph: bool,
    fold: bool = False,
    passes: Sequence[Pass] = PASSES,
) -> Compiled:
    """Pickles name this function."""
    return Compiled(fn, freeze=freeze, fold=fold, cuda_graph=cuda_graph, _passes=passes)


def _stream_for(backend: Backend, call: _Call) -> DeviceStream:
    """Choose as an operation does: a framework's current stream, else that of the first array."""
    current = next(filter(None, (each.current_stream for each in call.imported)), None)
    resident = (view.buffer.users[0] for view in call.views if view.spec.device)
    implied = current or next(resident, None)
    return choose_stream(backend, call.stream, implied, None, current is not None)


def _check_writable(position: int, imported: Imported) -> None:
    if (imported.raw or imported.view).buffer.readonly or (imported.copied and not imported.raw):
        raise ValueError(f"the function writes to array {position}, which is read-only")
