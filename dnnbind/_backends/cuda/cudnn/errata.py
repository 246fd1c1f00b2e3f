"""Where cuDNN's engines are wrong, or do what their notes do not say."""

from __future__ import annotations

import math

from dnnbind._backends.cuda.cudnn.lowering import even_out
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind.bindings.cudnn._engines import Engine


def needs_border(problem: ConvProblem) -> bool:
    """Tell whether `x` must be padded in memory: some wgrad engines get uneven padding wrong."""
    uneven = any(before != after for before, after in even_out(problem).padding)
    return uneven and problem.direction is Direction.FILTER


def uses_transforms(engine: Engine, problem: ConvProblem) -> bool:
    """Tell whether an engine works on Fourier or Winograd transforms.

    The wgrad Winograd engine has no numerical note. It is detected by the workspace being its only
    knob. The GEMM engines for 1x1 filters look alike, and are excluded.
    """
    if any(note.name.startswith(("FFT", "WINOGRAD")) for note in engine.notes):
        return True
    slides = math.prod(problem.w.shape[2:]) > 1 and max(problem.geometry.stride) == 1
    return problem.direction is Direction.FILTER and slides and engine.has_only_workspace_knob
