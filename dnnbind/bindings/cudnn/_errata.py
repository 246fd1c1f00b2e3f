"""Where cuDNN's convolution engines are known to be wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from dnnbind._core.problems.conv import Direction
from dnnbind.bindings import cublas

if TYPE_CHECKING:
    from dnnbind.bindings.cudnn._engines import Engine

_UNFIXED = 10**6
_PYTORCH = "PyTorch's Conv_v8.cpp"


class ConvolutionTraits(NamedTuple):
    """What the errata ask of a convolution."""

    direction: Direction
    #: The number of spatial axes.
    rank: int
    has_uneven_padding: bool


class Erratum(NamedTuple):
    """Engines that must not run where all the conditions hold, in any dtype."""

    #: The passes, with the engines' indices. cuDNN numbers the engines of each pass separately.
    engines: dict[Direction, tuple[int, ...]]
    reason: str
    source: str
    #: As ``cudnnGetVersion`` gives them.
    cudnn: range = range(_UNFIXED)
    #: A fused graph has its own numbering too. The sources list no fused engine, so these are the
    #: ones with the same knobs and notes as `engines`.
    fused_engines: tuple[int, ...] = ()
    #: The number of spatial axes.
    rank: int | None = None
    sm: int | None = None
    #: For a fault in cuBLAS, the version that fixes it. Fused engines that call cuBLAS are refused.
    fixed_in_cublas: int | None = None
    only_uneven_padding: bool = False

    def covers(self, convolution: ConvolutionTraits, sm: int, version: int) -> bool:
        """Tell whether its conditions hold, on a GPU and a version of cuDNN."""
        return (
            convolution.direction in self.engines
            and version in self.cudnn
            and self.rank in (None, convolution.rank)
            and self.sm in (None, sm)
            and (convolution.has_uneven_padding or not self.only_uneven_padding)
            and not (self.fixed_in_cublas and cublas.version() >= self.fixed_in_cublas)
        )

    def names(self, direction: Direction, engine: Engine, fused: bool) -> bool:
        """Tell whether it is about this engine."""
        if not fused:
            return engine.index in self.engines[direction]
        in_cublas = bool(self.fixed_in_cublas) and engine.calls_cublas
        return in_cublas or engine.index in self.fused_engines

    def __str__(self) -> str:
        return f"{self.reason} (source: {self.source})"


#: PyTorch's are all the rules of its ``plan_errata_exception``. cudnn-frontend ships no rules.
ERRATA = (
    Erratum(
        {Direction.DATA: (23,)},
        "is reported to be faulty for a 3-D dgrad",
        _PYTORCH,
        rank=3,
    ),
    Erratum(
        {Direction.FORWARD: (23,)},
        "gives wrong values in 3-D, in cuDNN 9.8 to 9.14",
        f"{_PYTORCH}, rule 163539",
        cudnn=range(90800, 91500),
        fused_engines=(23,),
        rank=3,
    ),
    Erratum(  # seen on sm_86, and banned on every GPU
        {Direction.FORWARD: (5,)},
        "gives values that vary from run to run, in cuDNN 9.23.1",
        f"{_PYTORCH}, rule 188288",
        cudnn=range(92301, 92400),
    ),
    Erratum(
        {Direction.FORWARD: (58,), Direction.DATA: (63,), Direction.FILTER: (63,)},
        "can access memory out of bounds on sm_120, with cuBLAS before 13.6.1",
        _PYTORCH,
        cudnn=range(92300, _UNFIXED),
        sm=120,
        fixed_in_cublas=130601,
    ),
    Erratum(
        {Direction.FILTER: (1, 20)},
        "some wgrad engines accept uneven padding and give wrong values",
        "dnnbind's tests, on an H100",
        cudnn=range(91900, 92000),
        only_uneven_padding=True,
    ),
)


def erratum_for(
    convolution: ConvolutionTraits, engine: Engine, sm: int, version: int, *, fused: bool
) -> Erratum | None:
    """Return the erratum that bans an engine, if any does."""
    covering = (each for each in ERRATA if each.covers(convolution, sm, version))
    return next((e for e in covering if e.names(convolution.direction, engine, fused)), None)
