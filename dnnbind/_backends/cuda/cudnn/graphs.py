"""Candidates that run an operation graph as one launch, with any staging around it."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from dataclasses import dataclass

from dnnbind._backends.cuda.cudnn.engines import Cudnn
from dnnbind._backends.cuda.cudnn.lowering import LARGEST_TENSOR, Step, append_steps
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._backends.cuda.planning.launch_list import WORKSPACE, BufferSlice, LaunchList
from dnnbind._core.dtypes import UINT8
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec, aligned, packed_spec
from dnnbind.bindings.cudnn._backend import Target
from dnnbind.bindings.cudnn._engines import Engine, declined, engines
from dnnbind.bindings.cudnn._generated import NumericalNote
from dnnbind.bindings.cudnn._graph.graph import OperationGraph
from dnnbind.bindings.cudnn._graph.plan import BoundPlan
from dnnbind.bindings.cudnn._graph.signature import Signature
from dnnbind.errors import CudnnError, NativeError, NotSupportedError


class StagedGraph(abc.ABC):
    """A problem as cuDNN sees it. What must be repacked lies at the start of the workspace."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        #: The graph's inputs and outputs, in the order of their declaration.
        self.tensors: dict[str, BufferSlice] = {}
        self.before: list[Step] = []
        self.after: list[Step] = []
        self.staging_bytes = 0

    @abc.abstractmethod
    def graph(self, target: Target) -> OperationGraph:
        """Describe the work between the steps, or raise `NotSupportedError`."""

    def stage(self, spec: Spec) -> BufferSlice:
        """Reserve room for a dense tensor."""
        room = BufferSlice(WORKSPACE, spec, self.staging_bytes)
        self.staging_bytes += aligned(spec.nbytes)
        return room


def graph_candidates(library: Cudnn, staged: StagedGraph, report: Report) -> Iterator[Candidate]:
    """Yield the engines that cuDNN ranks for a graph, or note why there are none."""
    offered = False
    try:
        graph = staged.graph(library.target)
        if any(each.nbytes > LARGEST_TENSOR for each in graph._real):
            raise NotSupportedError("a tensor spans 2 GiB or more")
        for engine in engines(graph):
            offered = True
            yield GraphCandidate(library, staged, engine)
    except CudnnError as error:
        report.refuse("cudnn", declined(error))
    except NotSupportedError as error:
        report.refuse("cudnn", str(error))
    else:
        if not offered:
            report.refuse("cudnn", "cuDNN offers no engine")


@dataclass(frozen=True)
class GraphCandidate(Candidate):
    """One configuration of an engine."""

    library: Cudnn
    staged: StagedGraph
    engine: Engine

    def __str__(self) -> str:
        return f"cudnn engine {self.engine.index}"

    @property
    def staging_bytes(self) -> int:
        return self.staged.staging_bytes

    @property
    def key(self) -> str:
        return f"{self}, {self.engine.rank}"

    @property
    def family(self) -> str:
        return str(self)

    @property
    def is_slow_to_build(self) -> bool:
        return self.engine.compiles_at_run_time

    def declines(self, error: NativeError) -> bool:
        return isinstance(error, CudnnError) and bool(declined(error))

    def build(self, launches: LaunchList) -> Built | str:
        engine, policy, problem = self.engine, launches.policy, self.staged.problem
        varies = engine.graph._adds_atomically or NumericalNote.NONDETERMINISTIC in engine.notes
        if varies and policy.deterministic:
            return "is not deterministic"
        signature = Signature.of(engine.graph)
        try:
            # The engine's own figure saves compiling a plan that would be refused.
            nbytes = signature.workspace_bytes + engine.workspace_bytes
            if nbytes <= policy.workspace_limit:
                key, title = (problem.signature, self.key), f"{problem}: {self}"
                plan = BoundPlan(self.library.saved_plan(engine, key, title), signature)
                nbytes = plan.workspace_bytes
        except CudnnError as error:
            return declined(error)
        if nbytes > policy.workspace_limit:
            return f"needs {nbytes:,} bytes, more than workspace_limit"
        return self._assemble(launches, plan)

    def _assemble(self, launches: LaunchList, plan: BoundPlan) -> Built:
        staged, nbytes = self.staged, plan.workspace_bytes
        launches.engine, launches.workspace_bytes = str(self), staged.staging_bytes
        before = append_steps(launches, staged.before)
        room = [launches.scratch(packed_spec((nbytes,), UINT8, None))] if nbytes else []
        launches.add(self.library.bind(plan), *staged.tensors.values(), *room)
        after = append_steps(launches, staged.after)
        built = Built.of(launches, ", then ".join([*before, str(self), *after]))
        return built._replace(cudnn_workspace_bytes=nbytes, cudnn_plans=1)
