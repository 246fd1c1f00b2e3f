"""Where the direct kernel is faster than cuDNN's first choice, from measurements on an H100."""

from __future__ import annotations

from dnnbind._backends.cuda.launch import WORTH_COMPILING
from dnnbind._core.conv import ConvProblem, ImageProblem
from dnnbind._core.options import Policy


def direct_wins(problem: ConvProblem, policy: Policy) -> bool:
    """Judge a problem that the direct kernel can take."""
    return isinstance(problem, ImageProblem) or problem.products >= WORTH_COMPILING
