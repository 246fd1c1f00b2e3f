"""Keeping away from cuDNN's errata, and from engines that do what their notes do not say."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from dnnbind._backends.cuda.cudnn.lowering import StagingPlan, even_out
from dnnbind._core.geometry import Geometry
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind.bindings.cudnn import _errata
from dnnbind.bindings.cudnn._engines import Engine

if TYPE_CHECKING:
    from dnnbind._backends.cuda.cudnn.engines import Cudnn


def erratum_for(library: Cudnn, staging: StagingPlan, engine: Engine) -> _errata.Erratum | None:
    """Return the erratum that bans an engine in a layout variant, if any does."""
    traits, fused = _traits(staging.problem, staging.geometry), staging.variant.fused
    return _errata.erratum_for(traits, engine, library.sm, library.version, fused=fused)


def reason_to_pad(library: Cudnn, problem: ConvProblem) -> str | None:
    """Say why `x` must be padded in memory, if it must.

    An engine may accept uneven padding and compute it wrongly. So it goes only to a pass all of
    whose engines have been tested with it, and found right.
    """
    traits = _traits(problem, even_out(problem))
    if not traits.has_uneven_padding:
        return None
    if not library.is_measured:
        return "no engine has been tested with it on this GPU and version of cuDNN"
    known = (each for each in _errata.ERRATA if each.only_uneven_padding)
    return next((str(e) for e in known if e.covers(traits, library.sm, library.version)), None)


def _traits(problem: ConvProblem, geometry: Geometry) -> _errata.ConvolutionTraits:
    return _errata.ConvolutionTraits(problem.direction, len(geometry.stride), geometry.is_uneven)


def uses_transforms(engine: Engine, problem: ConvProblem) -> bool:
    """Tell whether an engine works on Fourier or Winograd transforms.

    The wgrad Winograd engine has no numerical note. It is detected by the workspace being its only
    knob. The GEMM engines for 1x1 filters look alike, and are excluded.
    """
    if any(note.name.startswith(("FFT", "WINOGRAD")) for note in engine.notes):
        return True
    slides = math.prod(problem.w.shape[2:]) > 1 and max(problem.geometry.stride) == 1
    return problem.direction is Direction.FILTER and slides and engine.has_only_workspace_knob
