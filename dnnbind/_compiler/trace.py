"""Tracing a function, and refusing one whose later calls would differ from that trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnbind._backends.base import Backend
from dnnbind._compiler import host_arrays, source, structure
from dnnbind._compiler.structure import Skeleton
from dnnbind._compiler.tracer import Tracer
from dnnbind._core.options import call_in_capture
from dnnbind._core.view import View
from dnnbind._runtime import transfer
from dnnbind._runtime.streams import Stream
from dnnbind._tensor.tensor import Tensor, as_operand
from dnnbind.errors import NotSupportedError


def trace(
    fn: Callable[..., Any], backend: Backend, skeleton: Skeleton, views: Sequence[View]
) -> tuple[Tracer, Skeleton]:
    """Run a function on stand-ins for these arrays. Returns the trace, and what was returned.

    It runs twice if it keeps one of the trace's tensors, since a second use of that raises; or if
    it writes to a framework's array, which must then be the same array again.
    """
    run = functools.partial(_run, fn, backend, skeleton, views)
    tracer, returned = run()
    if has_leaked := tracer.has_leaked():
        _check_returned(returned)
    if (written := _written_to_frameworks(tracer)) or has_leaked:
        _first = tracer  # which holds its arrays, so that new ones get other addresses
        tracer, returned = run()
        if _written_to_frameworks(tracer) != written:
            raise NotSupportedError(
                "the function writes to an array that it makes with another library, which a "
                "compiled call would not make again; use dnnbind.empty or zeros"
            )
        del _first
    host_arrays.check_unchanged(tracer.externals)
    host_arrays.find_private(tracer.externals)
    return tracer, returned


def inline(
    tracer: Tracer, fn: Callable[..., Any], skeleton: Skeleton, views: Sequence[View]
) -> Any:
    """Add a compiled function's call to another's trace. It takes tensors and returns new ones."""
    returned, results = _call(fn, skeleton, list(map(tracer.resident, views)))
    copies = (transfer.repack(v, v.spec.packed(tracer.device), tracer.stream) for v in results)
    return structure.unflatten(returned, map(Tensor, copies))


def _call(
    fn: Callable[..., Any], skeleton: Skeleton, views: Sequence[View]
) -> tuple[Skeleton, list[View]]:
    args, kwargs = structure.unflatten(skeleton, map(Tensor, views))
    arrays: list[Any] = []
    returned = structure.flatten(fn(*args, **kwargs), arrays)
    return returned, [as_operand(array).view for array in arrays]


def _run(
    fn: Callable[..., Any], backend: Backend, skeleton: Skeleton, views: Sequence[View]
) -> tuple[Tracer, Skeleton]:
    def record() -> Skeleton:
        returned, results = _call(fn, skeleton, list(map(tracer.argument, views)))
        for view in results:
            tracer.result(view)
        return returned

    tracer = Tracer(backend)
    try:
        stream = Stream._of(backend, tracer.stream)
        return tracer, call_in_capture(record, stream, backend.device, tracer)
    except NotSupportedError as error:
        if line := source.raising_line(error):
            error.args = (f"{error}\n  at {line}",)
        raise
    finally:
        tracer.finish()


def _check_returned(returned: Skeleton) -> None:
    for obj in structure.other_objects(returned):
        if not isinstance(obj, int | str | None):
            raise NotSupportedError(
                f"the function returns a {type(obj).__name__}, in which compile cannot replace "
                "tensors; return them in tuples, named tuples, lists or dicts"
            )


def _written_to_frameworks(tracer: Tracer) -> list[int]:
    """Return the addresses of the written arrays that are neither dnnbind's nor NumPy's."""
    views = (each.view for each in tracer.externals if each.view and each.is_written)
    return [v.ptr for v in views if not isinstance(v.buffer.owner, np.ndarray | None)]
