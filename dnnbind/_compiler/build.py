"""The compiler from end to end, for one call's arguments: trace, translate, optimise, plan."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnbind._backends.base import Backend
from dnnbind._compiler.constants import ConstantPool, Constants, problems_for
from dnnbind._compiler.explain import Origin, explanation
from dnnbind._compiler.externals import External
from dnnbind._compiler.graph import Graph
from dnnbind._compiler.program import Checks, Program
from dnnbind._compiler.progress import Progress
from dnnbind._compiler.sources import Aliasing, Sources
from dnnbind._compiler.structure import Skeleton
from dnnbind._compiler.tracer import Tracer
from dnnbind._compiler.translate import Translation, translate
from dnnbind._compiler.values import Role
from dnnbind._compiler.weight_updates import weight_updates
from dnnbind._core.options import current_options
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View

Pass = Callable[[Graph], None]

# A program's new constants count towards its size only so far: they may be the weights, which all
# later programs share.
_MAX_COUNTED_BYTES = 128 << 20


class Settings(NamedTuple):
    """The arguments of `compile`."""

    fn: Callable[..., Any]
    freeze: bool
    cuda_graph: bool
    fold: bool
    passes: Sequence[Pass]

    @property
    def title(self) -> str:
        return str(getattr(self.fn, "__name__", type(self.fn).__name__))


@dataclass(frozen=True)
class Compilation:
    """A program, and what a call needs around it."""

    program: Program
    sources: Sources
    #: That of the call that was traced; ``None`` if the program holds for any.
    aliasing: Aliasing | None
    #: What the function returns, and the position among the results of its first array.
    returned: Skeleton
    first_returned: int
    #: The memory that it has added, on the host and the device.
    nbytes: int
    explain: Callable[[], str]


def build(
    settings: Settings,
    backend: Backend,
    traced: tuple[Tracer, Skeleton],
    views: Sequence[View],
    stream: DeviceStream,
    pool: ConstantPool,
) -> Compilation:
    """Return the program for a trace. Inside a capture nothing can run, so nothing is folded."""
    tracer, returned = traced
    constants = None if stream.capture() else Constants(pool, backend, stream)
    used = tracer.externals
    Sources(used).check_staging(views)
    with contextlib.closing(Progress(settings.title)) as progress:
        translation = translate(tracer, constants, settings.freeze, settings.fold)
        for rewrite in settings.passes:
            rewrite(translation.graph)
        checks = _remaining_checks(translation, tracer.checks)
        program, origins = _plan(settings, backend, translation, used, checks, progress)

    may_alias = any(m.is_written for m in used) and any(m.argument is not None for m in used)
    sources = Sources(used)  # anew, as `translate` has changed which of them are written
    refusals, count = list(translation.graph.refusals), len(tracer.calls) - len(tracer.results)
    return Compilation(
        program,
        sources,
        sources.aliasing(sources.of(views)) if may_alias else None,
        returned,
        len(tracer.checks),
        program.host_bytes + min(constants.new_bytes if constants else 0, _MAX_COUNTED_BYTES),
        lambda: explanation(program, origins, refusals, count),
    )


def _remaining_checks(translation: Translation, checks: Checks) -> Checks:
    """Make the checks of constants now, so that no call has to wait for them."""
    graph, remaining = translation.graph, {}
    for position, check in checks.items():
        (node,) = graph.writers(translation.results[position].value)
        if graph.constants and node.is_copy and graph.is_known(node.inputs[0].value):
            check(graph.constants.read(graph, node.inputs[0]).item())
            graph.remove(node)
        else:
            remaining[position] = check
    return remaining


def _plan(
    settings: Settings,
    backend: Backend,
    translation: Translation,
    used: Sequence[External],
    checks: Checks,
    progress: Progress,
) -> tuple[Program, list[Origin]]:
    """Prepare every problem that is left, and compute the constants that the program reads."""
    graph = translation.graph
    nodes = [node for node in graph.nodes() if node.output.value.role is not Role.CONSTANT]
    nodes = weight_updates(graph) + nodes
    values = list(dict.fromkeys(v for n in nodes for v in n.reads if v.role is Role.CONSTANT))
    wanted = graph.constants.resolve(graph, values) if graph.constants else []

    problems = [(node.problem, node.policy) for node in nodes] + problems_for(wanted)
    distinct = list(dict.fromkeys(problems))
    progress.total = len(distinct)
    prepared = backend.prepare_all(distinct, current_options().allocator, progress.advance)
    executables = dict(zip(distinct, prepared, strict=True))
    if graph.constants:
        graph.constants.compute(wanted, executables)

    by_node = {node: executables[node.problem, node.policy] for node in nodes}
    constants = dict(zip(values, wanted, strict=True))
    program = Program(backend, translation, used, by_node, constants, checks, settings.cuda_graph)
    return program, list(map(Origin.of, nodes))
