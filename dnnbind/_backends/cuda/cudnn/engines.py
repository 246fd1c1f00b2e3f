"""cuDNN's candidates for a convolution, in order of preference, and the reasons to refuse one."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from dnnbind._backends.base import Run
from dnnbind._backends.cuda import cards
from dnnbind._backends.cuda.cudnn.errata import erratum_for, reason_to_pad, uses_transforms
from dnnbind._backends.cuda.cudnn.heuristics import GENERIC_ENGINE, prefers_channels_first, ranked
from dnnbind._backends.cuda.cudnn.lowering import (
    LARGEST_TENSOR,
    LayoutVariant,
    StagingPlan,
    append_steps,
    is_pitched,
    staged_dtype,
)
from dnnbind._backends.cuda.jit.compile import WORTH_COMPILING
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._backends.cuda.planning.launch_list import WORKSPACE, BufferSlice, LaunchList
from dnnbind._core import disk_cache
from dnnbind._core.dtypes import FLOAT32, UINT8, is_half
from dnnbind._core.options import Policy
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.spec import packed_spec
from dnnbind.bindings import cudnn
from dnnbind.bindings.cuda._driver import DeviceProperties
from dnnbind.bindings.cudnn._backend import Target
from dnnbind.bindings.cudnn._engines import Engine, ExecutionPlan, declined, engines
from dnnbind.bindings.cudnn._generated import NumericalNote as Note
from dnnbind.errors import CudnnError, NativeError

#: The engine of a problem without multiply-adds.
IDLE = "direct, with nothing to multiply"
# From this many multiply-adds on, a Winograd or FFT engine can halve the time of float32 sums.
_WORTH_TRANSFORMING = 1 << 26
# As the product over the axes.
_LARGE_STRIDE = 16


class Cudnn(NamedTuple):
    """cuDNN, for one GPU."""

    #: What stands for the GPU in planning. It is not the executor's handle, so that a slow search
    #: holds no launch up.
    target: Target
    #: `Executor.bind`.
    bind: Callable[[ExecutionPlan], Run]
    #: The GPU's model and the versions, for which a saved plan holds.
    platform: str
    #: Whether dnnbind's heuristics were measured, and its GPU tests run, on this GPU and version.
    is_measured: bool
    #: The compute capability, such as 90; and cuDNN's version, such as 91901.
    sm: int
    version: int

    @classmethod
    def on(
        cls, gpu: DeviceProperties, target: Target, bind: Callable[[ExecutionPlan], Run], name: str
    ) -> Cudnn:
        """Return the installed cuDNN, for the GPU and driver that `name` describes."""
        version = cudnn.version()
        measured = cards.is_measured(gpu, version)
        return cls(target, bind, f"{name}, cuDNN {version}", measured, gpu.capability, version)

    def saved_plan(self, engine: Engine, key: disk_cache.Key, title: str) -> ExecutionPlan:
        """Build an engine's plan, unless the disk has it. `key` identifies graph and engine."""
        key = self.platform, *key
        if saved := disk_cache.load("plan", key):
            with contextlib.suppress(CudnnError):
                return ExecutionPlan.restore(self.target, saved, len(engine.graph._real))
        plan = engine.build()
        with contextlib.suppress(CudnnError):  # not every engine can save one
            disk_cache.store("plan", key, title, plan.saved())
        return plan

    def candidates(self, problem: ConvProblem, report: Report) -> Iterator[EngineCandidate]:
        """Yield the engines of each layout variant. cuDNN is asked for no more than are taken."""
        if reason := reason_to_pad(self, problem):
            report.refuse("uneven padding in cuDNN", reason)
        widened = staged_dtype(problem.x.dtype, self.sm) != problem.x.dtype
        repacks = self.is_measured and prefers_channels_first(problem)
        channels_last = problem.first.channels_last and not repacks
        plain = LayoutVariant(channels_last, padded=bool(reason), widened=widened)
        for variant, optional, fallback in _variants(problem, plain):
            staging, offered = StagingPlan(problem, variant), False
            try:
                graph = staging.graph(self.target)
                corrected = self.is_measured and not fallback
                ranking = ranked(graph, staging) if corrected else engines(graph, fallback=fallback)
                for engine in ranking:
                    offered = True
                    yield EngineCandidate(self, staging, engine, optional)
            except CudnnError as error:
                report.refuse(str(variant), declined(error))
                continue
            if not offered:
                report.refuse(str(variant), "cuDNN offers no engine")


@dataclasses.dataclass(frozen=True)
class EngineCandidate(Candidate):
    """One configuration of an engine, for one staging plan."""

    library: Cudnn
    staging: StagingPlan
    engine: Engine
    #: Whether a later variant is likely to do better than the generic engine in this one.
    optional: bool

    def __str__(self) -> str:
        return f"{self.family}, {self.staging.variant}"

    @property
    def staging_bytes(self) -> int:
        return self.staging.staging_bytes

    @property
    def key(self) -> str:
        return f"{self}, {self.engine.rank}"

    @property
    def family(self) -> str:
        return f"cudnn engine {self.engine.index}"

    @property
    def group(self) -> Hashable:
        return self.staging

    @property
    def is_slow_to_build(self) -> bool:
        return self.engine.compiles_at_run_time

    @property
    def is_last_resort(self) -> bool:
        return self.staging.variant.padded

    def declines(self, error: NativeError) -> bool:
        return isinstance(error, CudnnError) and bool(declined(error))

    def substitutes(self, report: Report) -> Iterator[Candidate]:
        """The generic engine needs no workspace of its own, so now every variant may have it."""
        for each in self.library.candidates(self.staging.problem, report):
            yield dataclasses.replace(each, optional=False)

    def build(self, launches: LaunchList) -> Built | str:
        if objection := _objection(self, launches.policy):
            return objection
        try:
            plan = self._saved_plan() if self.engine.compiles_at_run_time else self.engine.build()
        except CudnnError as error:
            return declined(error)
        if plan.workspace_bytes > launches.policy.workspace_limit:
            return f"needs {plan.workspace_bytes:,} bytes, more than workspace_limit"
        launches.engine, run = str(self), self.library.bind(plan)
        built = _assemble(launches, self.staging, run, plan.workspace_bytes)
        return built._replace(cudnn_workspace_bytes=plan.workspace_bytes, cudnn_plans=1)

    def _saved_plan(self) -> ExecutionPlan:
        problem = self.staging.problem
        # A saved plan knows its tensors by their positions.
        key = problem.signature, self.key, *self.staging.tensors
        return self.library.saved_plan(self.engine, key, f"{problem}: {self}")


def epilogue_alone(problem: ConvProblem, launches: LaunchList) -> Built:
    """Build a problem that has no multiply-adds. It does not load cuDNN."""
    launches.engine = IDLE
    return _assemble(launches, StagingPlan(problem, LayoutVariant(False)), None, 0)


def _assemble(launches: LaunchList, staging: StagingPlan, run: Run | None, nbytes: int) -> Built:
    """Put the staging steps around cuDNN's launch, whose workspace follows the staged tensors."""
    before = append_steps(launches, staging.before)
    if run:
        room = BufferSlice(WORKSPACE, packed_spec((nbytes,), UINT8, None), staging.staging_bytes)
        launches.add(run, *staging.tensors.values(), *[room] * bool(nbytes))
    after = append_steps(launches, staging.after)
    launches.workspace_bytes = staging.staging_bytes + nbytes
    return Built.of(launches, ", then ".join([*before, launches.engine, *after]))


def _variants(
    problem: ConvProblem, plain: LayoutVariant
) -> Iterator[tuple[LayoutVariant, bool, bool]]:
    """Yield (variant, whether it is optional, whether to ask for fallback engines), best first."""
    # A widened result needs a kernel to round it, which applies the epilogue too.
    if problem.direction is Direction.FORWARD and not plain.widened:
        in_place = is_pitched(problem.x) and not plain.padded
        pitched = [dataclasses.replace(plain, pitched=True)] if in_place else []
        if is_fusable(problem):
            for variant in (*pitched, plain):
                yield dataclasses.replace(variant, fused=True), True, False
        for variant in pitched:
            yield variant, True, False
    required = [plain, dataclasses.replace(plain, channels_last=not plain.channels_last)]
    if any(map(any, problem.geometry.padding)) and not plain.padded:
        required += [dataclasses.replace(variant, padded=True) for variant in required]
    widened = [LayoutVariant(False, padded=plain.padded, widened=True)]
    for variant in required + widened * (not plain.widened and _needs_scatter(problem)):
        yield variant, False, False
    for variant in required:
        yield variant, False, True


def _needs_scatter(problem: ConvProblem) -> bool:
    """Tell whether a float16 dgrad should try float32 copies before cuDNN's fallback engines.

    For a large stride those can take seconds, as they visit every tap for every element of the
    result. The engine that scatters instead is ranked only for other dtypes.
    """
    x, stride = problem.x, math.prod(problem.geometry.stride)
    padded = math.prod((*x.shape[:2], *problem.geometry.padded(x.shape[2:])))
    fits = FLOAT32.itemsize * max(padded, problem.w.size, problem.y.size) <= LARGEST_TENSOR
    is_dgrad = problem.direction is Direction.DATA
    return is_dgrad and x.dtype.name == "float16" and stride >= _LARGE_STRIDE and fits


def is_fusable(problem: ConvProblem) -> bool:
    """Tell whether cuDNN has fused engines that are as fast as its plain ones."""
    return (
        problem.has_epilogue and problem.activation in (None, "relu") and not problem.is_depthwise
    )


def _objection(candidate: EngineCandidate, policy: Policy) -> str | None:
    problem = candidate.staging.problem
    notes, dtype, work = candidate.engine.notes, candidate.staging.dtype, problem.multiply_adds
    if erratum := erratum_for(candidate.library, candidate.staging, candidate.engine):
        return str(erratum)
    if candidate.optional and candidate.engine.index == GENERIC_ENGINE:
        return "the generic engine, which is slower than the next layout variant"
    if work < WORTH_COMPILING and candidate.engine.compiles_at_run_time:
        return "compiles a kernel for each shape, which so little work cannot repay"
    if Note.DOWN_CONVERT_INPUTS in notes:
        return "rounds its inputs to a narrower type"
    if Note.TENSOR_CORE in notes and dtype == FLOAT32 and not policy.tf32:
        return "computes in TF32"
    # The scalar 3-D wgrad has this note for its atomic additions, which are in the result's dtype.
    is_3d_wgrad = problem.direction is Direction.FILTER and len(problem.x.shape) == 5
    is_scalar = Note.TENSOR_CORE not in notes
    adds_atomically = is_3d_wgrad and is_scalar and Note.NONDETERMINISTIC in notes
    if Note.REDUCED_PRECISION_REDUCTION in notes and not (is_half(dtype) or adds_atomically):
        return "sums in reduced precision"
    is_float32_gradient = problem.is_gradient and problem.x.dtype == FLOAT32
    may_transform = is_float32_gradient and work >= _WORTH_TRANSFORMING
    if not may_transform and uses_transforms(candidate.engine, problem):
        return "works on transformed data, which rounds even where the sums are exact"
    if Note.NONDETERMINISTIC in notes and policy.deterministic:
        return "is not deterministic"
    return None
