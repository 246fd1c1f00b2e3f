"""What the planner refused and why, and what would be faster."""

from __future__ import annotations

from collections.abc import Iterator

from dnnbind._core.conv import ConvProblem
from dnnbind._core.dtypes import FLOAT32, is_half
from dnnbind._core.options import Policy
from dnnbind._core.spec import FULL_ALIGNMENT


class Report:
    """The part of `explain` that does not describe the chosen route."""

    def __init__(self, problem: ConvProblem, policy: Policy) -> None:
        self._problem = problem
        self._policy = policy
        self._refusals: dict[tuple[str, str], None] = {}
        self._tunings: list[str] = []

    def refuse(self, candidate: str, reason: str) -> None:
        """Note a refusal. An engine's many configurations are listed once."""
        self._refusals[candidate, reason] = None

    def tuning(self, summary: str) -> None:
        """Note what came of tuning."""
        self._tunings.append(f"tuning: {summary}")

    def lines(self) -> list[str]:
        refused = [f"refused: {candidate}: {reason}" for candidate, reason in self._refusals]
        return self._tunings + refused + [f"faster: {advice}" for advice in self._advice()]

    def _advice(self) -> Iterator[str]:
        problem, first, w = self._problem, self._problem.first, self._problem.w
        reasons = " ".join(reason for _, reason in self._refusals)
        tensor_cores = is_half(w.dtype) or (w.dtype == FLOAT32 and self._policy.tf32)
        if "TF32" in reasons:
            yield "options(tf32=True) allows tensor cores, which keep 10 bits of each input"
        if "workspace_limit" in reasons:
            yield "a larger workspace_limit allows an engine that cuDNN ranks higher"
        second = problem.direction.inputs[1]
        names = [problem.label(name) for name in problem.direction.inputs]
        if tensor_cores and not first.channels_last:
            yield f"tensor cores read channels last; convert {' and '.join(names)} to layout='NHWC'"
        elif not problem.operands[second].is_packed(first.channels_last):
            layout = "NHWC" if first.channels_last else "NCHW"
            yield f"{names[1]} is repacked at every call; convert it once to layout='{layout}'"
        multiple = FULL_ALIGNMENT // w.dtype.itemsize
        ragged = w.shape[0] % multiple or w.shape[1] % multiple
        if tensor_cores and ragged and not problem.is_depthwise:
            yield f"tensor cores work on channel counts that are multiples of {multiple}"
        for name, spec in problem.operands.items():
            if spec.alignment < FULL_ALIGNMENT:
                label = problem.label(name)
                yield f"{label} is repacked at every call, as it is not 16-byte aligned"
