"""What would make a convolution faster."""

from __future__ import annotations

from collections.abc import Iterator

from dnnbind._backends.cuda.ops.conv.implicit_gemm import ENGINE as IMPLICIT_GEMM
from dnnbind._backends.cuda.ops.conv.tiles import VECTOR, is_wide
from dnnbind._core.dtypes import FLOAT32, is_half
from dnnbind._core.options import Policy
from dnnbind._core.problems.conv import ConvProblem, ImageProblem
from dnnbind._core.spec import FULL_ALIGNMENT


def advice(problem: ConvProblem, policy: Policy, engine: str) -> Iterator[str]:
    """Return the changes to the call that would speed that engine up."""
    if engine.startswith(IMPLICIT_GEMM):  # which takes only operands that lie well
        return iter(())
    return _for_cudnn(problem, policy) if engine.startswith("cudnn") else _for_direct(problem)


def _for_direct(problem: ConvProblem) -> Iterator[str]:
    x = problem.first
    name = problem.label(problem.direction.inputs[0])
    if isinstance(problem, ImageProblem):
        name = "the image"
    strides = (abs(stride) for n, stride in zip(x.shape, x.strides, strict=True) if n > 1)
    if min(strides, default=1) > 1:
        yield f"no two values of {name} are neighbours in memory; use its clone()"
    if is_wide(problem) and x.shape[1] % VECTOR:
        yield f"channels move {VECTOR} at a time, if their count is a multiple of that"


def _for_cudnn(problem: ConvProblem, policy: Policy) -> Iterator[str]:
    first, w = problem.first, problem.w
    tensor_cores = is_half(w.dtype) or (w.dtype == FLOAT32 and policy.tf32)
    weak_heuristics = not tensor_cores or problem.is_depthwise
    if weak_heuristics and not (policy.autotune or policy.deterministic):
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
    needs_padding = w.shape[0] % multiple or w.shape[1] % multiple
    if tensor_cores and needs_padding and not problem.is_depthwise:
        yield f"tensor cores work on channel counts that are multiples of {multiple}"
    for name, spec in problem.operands.items():
        if spec.alignment < FULL_ALIGNMENT:
            label = problem.label(name)
            yield f"{label} is repacked at every call, as it is not 16-byte aligned"
