"""What the planner refused and why, and what would be faster."""

from __future__ import annotations

from collections.abc import Iterator

from dnnbind._backends.cuda.ops.conv.tiles import VECTOR, is_wide
from dnnbind._core.dtypes import FLOAT32, is_half
from dnnbind._core.options import Policy
from dnnbind._core.problems.conv import ConvProblem, ImageProblem
from dnnbind._core.spec import FULL_ALIGNMENT

# Past this many taps, the direct kernel's arithmetic takes longer than its reads.
_MANY_TAPS = 49


class Report:
    """The part of `explain` that does not describe the chosen route."""

    def __init__(self, problem: ConvProblem, policy: Policy) -> None:
        self._problem = problem
        self._policy = policy
        self._notes: dict[str, None] = {}

    def note(self, topic: str, text: str) -> None:
        """Add a line, unless it is there: an engine's many configurations are listed once."""
        self._notes[f"{topic}: {text}"] = None

    def refuse(self, candidate: str, reason: str) -> None:
        self.note("refused", f"{candidate}: {reason}")

    def notes(self) -> list[str]:
        return list(self._notes)

    def advice(self, engine: str) -> list[str]:
        """Return the changes that would speed up the route of that engine."""
        changes = self._for_cudnn() if engine.startswith("cudnn") else self._for_direct()
        return [f"faster: {change}" for change in (*self._for_options(), *changes)]

    def _for_options(self) -> Iterator[str]:
        reasons = " ".join(note for note in self._notes if note.startswith("refused"))
        if "TF32" in reasons:
            yield "options(tf32=True) allows tensor cores, which keep 10 bits of each input"
        if "workspace_limit" in reasons:
            yield "a larger workspace_limit allows routes that may be faster"
        if "deterministic" in reasons:
            yield "deterministic=False allows engines that may be faster"

    def _for_direct(self) -> Iterator[str]:
        problem, x = self._problem, self._problem.first
        name = problem.label(problem.direction.inputs[0])
        if isinstance(problem, ImageProblem):
            name, (*_, rows, columns) = "the image", problem.w.shape
            if rows * columns > max(_MANY_TAPS, 2 * (rows + columns)):
                yield (
                    f"a separable kernel, such as a Gaussian, takes {rows + columns} products "
                    f"instead of {rows * columns} as (1, {columns}) and then ({rows}, 1)"
                )
        steps = (abs(step) for n, step in zip(x.shape, x.strides, strict=True) if n > 1)
        if min(steps, default=1) > 1:
            yield f"no two values of {name} are neighbours in memory; use its clone()"
        if is_wide(problem) and x.shape[1] % VECTOR:
            yield f"channels move {VECTOR} at a time, if their count is a multiple of that"

    def _for_cudnn(self) -> Iterator[str]:
        problem, policy = self._problem, self._policy
        first, w = problem.first, problem.w
        tensor_cores = is_half(w.dtype) or (w.dtype == FLOAT32 and policy.tf32)
        misjudged = not tensor_cores or problem.is_depthwise
        if misjudged and not (policy.autotune or policy.deterministic):
            yield "options(autotune=True) often finds a better engine for such a problem"
        if problem.activation not in (None, "relu"):
            yield f"{problem.activation!r} takes a pass of its own; cuDNN fuses only 'relu' well"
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
