"""The engines that can run an operation graph, and the execution plans that they build."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence

from dnnbind.bindings._library import pointer_argument
from dnnbind.bindings.cuda._driver import sticky_error
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._backend import Descriptor, Target
from dnnbind.bindings.cudnn._generated import NumericalNote
from dnnbind.bindings.cudnn._graph.base import Graph
from dnnbind.bindings.cudnn._loading import take_last_error
from dnnbind.bindings.cudnn._logs import warnings_of
from dnnbind.errors import CudnnError, OutOfMemoryError

# The heuristics take about 0.1 ms for each configuration that is asked for, always from the top.
# The first is usually taken, so they are asked for one, then a few, then all.
_FETCH_SIZES = (1, 5, None)
# A logged reason is a sentence or a failed condition. Those that follow it are its callers.
_TRACEBACK = re.compile(
    r"^(check|init|finalize|analyze)_|isSupported|isValidSetting|[sS]tatus\b|^[\w.>-]+\([^()]*\)$"
)
# Engines for other GPUs decline every graph.
_OTHER_GPU = re.compile(r"only supported since|deviceVer|global index -1")
# Categories of status with which cuDNN declines a graph or an engine. The others mean that the
# library or the GPU is in trouble, which no other engine would mend.
_BAD_PARAM, _NOT_SUPPORTED, _INTERNAL = _DECLINED = 2, 3, 4


def engines(graph: Graph, *, fallback: bool = False) -> Iterator[Engine]:
    """Yield what cuDNN's heuristics offer, best first; or its fallbacks, which are slow."""
    mode = raw.CUDNN_HEUR_MODE_FALLBACK if fallback else raw.CUDNN_HEUR_MODE_A
    heuristics = (
        Descriptor(raw.CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
        .link(raw.CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph._descriptor)
        .set(raw.CUDNN_ATTR_ENGINEHEUR_MODE, raw.CUDNN_TYPE_HEUR_MODE, mode)
    )
    heuristics.link_gpu(graph._target, None, raw.CUDNN_ATTR_ENGINEHEUR_DEVICEPROP).finalize()
    attribute, kind = raw.CUDNN_ATTR_ENGINEHEUR_RESULTS, raw.CUDNN_BACKEND_ENGINECFG_DESCRIPTOR
    seen = 0
    for size in _FETCH_SIZES:
        configs = heuristics.get_descriptors(attribute, kind, size)
        take_last_error()  # of the engines that were passed over
        for rank, config in enumerate(configs[seen:], seen):
            yield Engine(graph, config, f"{'fallback' if fallback else 'choice'} {rank}")
        seen = len(configs)
        if size and seen < size:
            return


def refusals(graph: Graph) -> list[str]:
    """Return why a graph or its engines are passed over, sentences first. Only the log tells."""

    def ask() -> None:
        with contextlib.suppress(CudnnError):
            for fallback in (False, True):
                list(engines(graph, fallback=fallback))

    logged = [found[1] for line in warnings_of(ask) if (found := re.search("Reason: (.+)", line))]
    logged = [each for each in logged if not _OTHER_GPU.search(each)]
    sentences = [each.partition(" at: ")[0] for each in logged if " at: " in each]
    return sentences + [e for e in logged if " at: " not in e and not _TRACEBACK.search(e)]


def declined(error: CudnnError) -> str:
    """Return the reason for a refusal, or raise an error that is none."""
    category = error.status // 1000
    if category not in _DECLINED or isinstance(error, OutOfMemoryError):
        raise error
    if category == _INTERNAL and sticky_error():
        raise error
    return f"declined with {error.status_name}"


class Engine:
    """One configuration of one engine. It may still turn out not to support the graph."""

    def __init__(self, graph: Graph, config: Descriptor, rank: str) -> None:
        self.graph = graph
        #: Where cuDNN lists it, which tells one engine's configurations apart.
        self.rank = rank
        self._config = config

    @functools.cached_property
    def _engine(self) -> Descriptor:
        attribute = raw.CUDNN_ATTR_ENGINECFG_ENGINE
        return self._config.get_descriptors(attribute, raw.CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)[0]

    @functools.cached_property
    def index(self) -> int:
        """The engine's number, among those for this kind of graph."""
        return int(self._engine.get(raw.CUDNN_ATTR_ENGINE_GLOBAL_INDEX, raw.CUDNN_TYPE_INT64)[0])

    @functools.cached_property
    def notes(self) -> frozenset[NumericalNote]:
        """How the engine computes. Notes that are newer than these bindings are left out."""
        found = self._engine.get(
            raw.CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, raw.CUDNN_TYPE_NUMERICAL_NOTE, 32
        )
        return frozenset(note for note in NumericalNote if note in found)

    @functools.cached_property
    def _behavior(self) -> list[int]:
        return self._engine.get(
            raw.CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, raw.CUDNN_TYPE_BEHAVIOR_NOTE, 32
        )

    @property
    def workspace_bytes(self) -> int:
        """The workspace that its plan will need."""
        return int(
            self._config.get(raw.CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, raw.CUDNN_TYPE_INT64)[0]
        )

    @property
    def compiles_at_run_time(self) -> bool:
        """Whether building a plan runs NVRTC."""
        return raw.CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION in self._behavior

    @property
    def calls_cublas(self) -> bool:
        """Whether it hands its work to cuBLASLt. cuDNN tells this from 9.15 on."""
        return raw.CUDNN_BEHAVIOR_NOTE_CUBLASLT_DEPENDENCY in self._behavior

    @property
    def uses_clusters(self) -> bool:
        """Whether its kernels run as thread block clusters, as those written for Hopper do."""
        return raw.CUDNN_KNOB_TYPE_TILE_CGA_M in self._knobs

    @property
    def has_only_workspace_knob(self) -> bool:
        """Whether the workspace is its only knob."""
        return self._knobs == [raw.CUDNN_KNOB_TYPE_WORKSPACE]

    @property
    def tiling(self) -> tuple[int, int] | None:
        """Its choices for the tile size and the index mode, if those are its only knobs."""
        choices, knobs = (
            self._choices(),
            (raw.CUDNN_KNOB_TYPE_TILE_SIZE, raw.CUDNN_KNOB_TYPE_IDX_MODE),
        )
        return (choices[knobs[0]], choices[knobs[1]]) if choices.keys() == set(knobs) else None

    def _choices(self) -> dict[int, int]:
        attribute, kind = (
            raw.CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
            raw.CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
        )
        chosen = self._config.get_descriptors(attribute, kind, len(self._knobs))
        knobs = (
            k.get(raw.CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, raw.CUDNN_TYPE_KNOB_TYPE) for k in chosen
        )
        values = (
            k.get(raw.CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, raw.CUDNN_TYPE_INT64) for k in chosen
        )
        return {knob: value for (knob,), (value,) in zip(knobs, values, strict=True)}

    @functools.cached_property
    def _knobs(self) -> list[int]:
        attribute, kind = raw.CUDNN_ATTR_ENGINE_KNOB_INFO, raw.CUDNN_BACKEND_KNOB_INFO_DESCRIPTOR
        return [
            knob.get(raw.CUDNN_ATTR_KNOB_INFO_TYPE, raw.CUDNN_TYPE_KNOB_TYPE)[0]
            for knob in self._engine.get_descriptors(attribute, kind)
        ]

    def build(self) -> ExecutionPlan:
        """Make the plan, or raise the `CudnnError` that says why not."""
        plan = Descriptor(raw.CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
        plan.link_gpu(self.graph._target, raw.CUDNN_ATTR_EXECUTION_PLAN_HANDLE, None)
        plan.link(raw.CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, self._config).finalize()
        return ExecutionPlan(plan, len(self.graph._real))


class ExecutionPlan:
    """A built engine, for a graph with so many `tensors` in memory. `Executor` runs it."""

    def __init__(self, plan: Descriptor, tensors: int) -> None:
        self.descriptor = plan
        self.argument = pointer_argument(plan.ptr)
        self.tensors = tensors
        attribute = raw.CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE
        self.workspace_bytes: int = plan.get(attribute, raw.CUDNN_TYPE_INT64)[0]

    @classmethod
    def restore(cls, target: Target, saved: bytes, tensors: int) -> ExecutionPlan:
        """Return the plan that `saved` describes, or raise a `CudnnError`."""
        plan = Descriptor(raw.CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
        plan.link_gpu(
            target, raw.CUDNN_ATTR_EXECUTION_PLAN_HANDLE, raw.CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP
        )
        plan.set_text(raw.CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, saved)
        return cls(plan.finalize(), tensors)

    def addresses(self, arguments: tuple[int, ...]) -> Sequence[int]:
        """Return the tensors' addresses, then any workspace's, for the arguments of a launch."""
        return arguments

    def saved(self) -> bytes:
        """Return the plan as JSON, with any kernel that was compiled for it."""
        return self.descriptor.get_text(raw.CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION)
