"""The public graph, and the choice of an engine for it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

from dnnbind._core.arguments import integer
from dnnbind._core.dtypes import FLOAT32
from dnnbind._core.options import current_options
from dnnbind.bindings.cudnn._engines import Engine, declined, engines, refusals
from dnnbind.bindings.cudnn._errata import erratum_for
from dnnbind.bindings.cudnn._generated import NumericalNote
from dnnbind.bindings.cudnn._graph.attention import AttentionNodes
from dnnbind.bindings.cudnn._graph.limits import fault, hints, violations
from dnnbind.bindings.cudnn._graph.norms import NormNodes
from dnnbind.bindings.cudnn._graph.plan import Plan
from dnnbind.bindings.cudnn._graph.signature import Signature
from dnnbind.bindings.cudnn._graph.windows import WindowNodes
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._library import version
from dnnbind.errors import CudnnError, NotSupportedError


@dataclasses.dataclass(frozen=True)
class EngineConfig:
    """One of `OperationGraph.engines`: an engine, with a setting for each of its knobs."""

    #: The engine's number, among those for this kind of graph.
    index: int
    notes: frozenset[NumericalNote]
    #: Whether building a plan runs NVRTC, which takes about a second.
    compiles_at_run_time: bool
    #: Where cuDNN lists it, as ``"choice 2"`` or ``"fallback 0"``.
    rank: str
    _engine: Engine = dataclasses.field(repr=False, compare=False)


class OperationGraph(WindowNodes, NormNodes, AttentionNodes):
    """Operations that cuDNN fuses, for the GPU of `handle`. They are computed in `compute_dtype`.

    Declare the inputs with `tensor`. Each operation returns a virtual tensor, with its shape
    inferred, which never reaches memory unless it is passed to `output`. Then `build` a plan.
    """

    def engines(self) -> list[EngineConfig]:
        """Return what cuDNN offers and the options allow, best first. The graph is then final."""
        with contextlib.suppress(NotSupportedError):
            return [
                EngineConfig(each.index, each.notes, each.compiles_at_run_time, each.rank, each)
                for each in self._offered()
                if not self._objection(each)
            ]
        return []

    def build(
        self, *, workspace_limit: int | None = None, engine: EngineConfig | None = None
    ) -> Plan:
        """Return the plan of the first engine that works, or of `engine`. The graph is then final.

        `workspace_limit` is that of the options by default. If no engine will do, the
        `NotSupportedError` lists the reasons.
        """
        limit = current_options().policy.workspace_limit
        limit = limit if workspace_limit is None else integer("workspace_limit", workspace_limit, 0)
        if engine is not None and not isinstance(engine, EngineConfig):
            raise TypeError(f"engine must be one of this graph's engines(), not {engine!r}")
        if engine is not None and engine._engine.graph is not self:
            raise ValueError(f"{engine} was offered for another graph")
        reasons = []
        for each in [engine._engine] if engine else self._offered():
            outcome = self._objection(each) or self._handle._context.call(self._try, each, limit)
            if isinstance(outcome, Plan):
                return outcome
            reasons.append(f"engine {each.index}: {outcome}")
        raise _unsupported(reasons or self._refusals())

    @property
    def _handle(self) -> Handle:
        assert isinstance(self._target, Handle)  # a described GPU is for the back end's planning
        return self._target._require_open()

    def _offered(self) -> Iterator[Engine]:
        self._check_complete()
        self._fold_reshapes()
        if reasons := list(violations(self)):
            raise _unsupported(reasons)
        listed = itertools.chain(engines(self), engines(self, fallback=True))
        try:
            while each := self._handle._context.call(next, listed, None):
                yield each
        except CudnnError as error:
            raise _unsupported([*self._refusals(), declined(error)]) from error

    def _refusals(self) -> list[str]:
        return [*hints(self), *self._handle._context.call(refusals, self)]

    def _objection(self, engine: Engine) -> str | None:
        policy, notes = current_options().policy, engine.notes
        factors = {node.multiplies for node in self._nodes if node.multiplies is not None}
        sm = self._handle._context.properties.capability
        for traits in filter(None, (node.convolution for node in self._nodes)):
            if erratum := erratum_for(traits, engine, sm, version(), fused=len(self._nodes) > 1):
                return str(erratum)
        if reason := fault(self, engine):
            return reason
        if NumericalNote.DOWN_CONVERT_INPUTS in notes:
            return "rounds its inputs to a narrower type"
        if NumericalNote.TENSOR_CORE in notes and FLOAT32 in factors and not policy.tf32:
            return "computes in TF32, which dnnbind.options(tf32=True) allows"
        adds_atomically = self._adds_atomically or NumericalNote.NONDETERMINISTIC in notes
        if adds_atomically and policy.deterministic:
            return "is not deterministic"
        return None

    def _try(self, engine: Engine, limit: int) -> Plan | str:
        signature = Signature.of(self)
        try:
            if (nbytes := signature.workspace_bytes + engine.workspace_bytes) > limit:
                return f"needs {nbytes:,} bytes, more than workspace_limit"
            plan = Plan(self._handle, engine.build(), signature)
        except CudnnError as error:
            return f"{declined(error)}: {error}"
        if plan.workspace_bytes > limit:
            return f"needs {plan.workspace_bytes:,} bytes, more than workspace_limit"
        return plan


def _unsupported(reasons: list[str]) -> NotSupportedError:
    listed = "".join(f"\n  {reason}" for reason in dict.fromkeys(reasons))
    return NotSupportedError(
        f"cuDNN has no engine for this graph:{listed or ' it gives no reason'}"
    )
