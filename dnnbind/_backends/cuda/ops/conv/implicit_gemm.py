"""A forward convolution of half types as an implicit GEMM, by the dense layer's mma kernel."""

from __future__ import annotations

from dataclasses import dataclass

from dnnbind._backends.cuda.cards import AMPERE
from dnnbind._backends.cuda.jit.indexing import divider, widest_vector
from dnnbind._backends.cuda.jit.launch import KernelLaunch, index_type, template
from dnnbind._backends.cuda.ops.conv.direct import activation
from dnnbind._backends.cuda.ops.linear import mma
from dnnbind._backends.cuda.ops.linear.mma import MAX_COUNT, MAX_PITCH, VECTOR, Product
from dnnbind._backends.cuda.ops.linear.staging import as_rows, row_matrix
from dnnbind._backends.cuda.ops.linear.tiles import Tile
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.launch_list import LaunchList, named_slices
from dnnbind._core.dtypes import is_half
from dnnbind._core.problems.conv import ConvProblem, Direction, ImageProblem
from dnnbind._core.spec import Spec
from dnnbind.bindings.cuda._driver import DeviceProperties

ENGINE = "direct implicit GEMM"
#: The tall tiles span neighbouring windows, whose overlap L1 can serve. The others get ever smaller
#: and deeper, so that a small layer has many blocks.
TILES = (
    Tile(128, 64, 32, down=4, across=1, splits=1, stages=4, blocks=3, caches_x=True),
    Tile(128, 32, 32, down=4, across=1, splits=1, stages=4, blocks=5, caches_x=True),
    Tile(64, 64, 64, down=2, across=2, splits=2, stages=6, blocks=2),
    Tile(64, 32, 64, down=4, across=1, splits=1, stages=6, blocks=4),
    Tile(32, 32, 128, down=2, across=1, splits=4, stages=6, blocks=3),
    Tile(16, 16, 256, down=1, across=1, splits=8, stages=6, blocks=3),
)
# The `WindowAxis` that a 1-D convolution lacks.
_UNIT_AXIS = 1, divider(1), 1, 0, 1, 1, 0


def applies_to(problem: ConvProblem, gpu: DeviceProperties) -> bool:
    """Tell whether the kernel could take a problem, if its operands lay right.

    It gains microseconds, on layers that take a plain call's host longer than that to launch. So
    only a compiled program repays its compilation.
    """
    return (
        problem.is_compiled
        and gpu.capability >= AMPERE
        and problem.direction is Direction.FORWARD
        and not isinstance(problem, ImageProblem)
        and is_half(problem.x.dtype)
        and len(problem.x.shape) <= 4
        and problem.geometry.groups == 1
        and problem.has_multiply_adds
        and not problem.has_beta
    )


def objection(problem: ConvProblem) -> str | None:
    """Return why the kernel cannot take a problem of its kind, if it cannot. It repacks nothing."""
    x, w, bias = problem.x, problem.w, problem.bias
    if not (_has_channel_vectors(x) and _has_channel_vectors(w) and w.is_packed(True)):
        return f"it takes x and a packed w in NHWC, with aligned vectors of {VECTOR} channels"
    pitches = [problem.terms]
    for spec in filter(None, (problem.y, problem.residual)):
        matrix = as_rows(_pixels(spec), aligned=False)
        if not matrix or (spec.shape, spec.dtype) != (problem.y.shape, x.dtype):
            return "it takes a result and a residual in NHWC, with evenly spaced pixels"
        pitches.append(matrix.strides[0])
    if bias and not as_rows(bias, aligned=True):
        return "it takes only a contiguous, aligned bias"
    product = product_of(problem)
    counts = product.rows, *map(product.blocks, TILES), *problem.geometry.padded(x.shape[2:])
    if max(counts) > MAX_COUNT or max(pitches) > MAX_PITCH or index_type(x) != "int32":
        return "it counts pixels, tiles and the offsets in x in 32 bits"
    return None


def product_of(problem: ConvProblem) -> Product:
    """Return the GEMM, which has a row for each output pixel and a column for each filter."""
    y, residual, filters = problem.y, problem.residual, problem.w.shape[0]
    store_width = mma.store_width(_pixels(y), residual and _pixels(residual))
    return Product(y.size // filters, problem.terms, filters, 0, VECTOR, store_width)


@dataclass(frozen=True)
class ImplicitGemm(Candidate):
    """The kernel, with one of `TILES`."""

    problem: ConvProblem
    tile: Tile

    def __str__(self) -> str:
        return f"{ENGINE}, tiles of {self.tile}"

    def build(self, launches: LaunchList) -> Built:
        problem, tile, product = self.problem, self.tile, product_of(self.problem)
        epilogue = activation(problem)
        name = template(
            "conv_mma",
            problem.x.dtype,
            (problem.bias or problem.y).dtype,
            bool(problem.bias),
            bool(problem.residual),
            epilogue.name,
            template("Tile", *product.fitted(tile)),
            product.store_width == VECTOR,
        )
        residual_pitch, y_pitch = (
            row_matrix(_pixels(spec)).strides[0]
            for spec in (problem.residual or problem.y, problem.y)
        )
        pitches = problem.x.strides[0], product.depth, residual_pitch, 0, y_pitch
        launch = KernelLaunch(
            launches.compiler("ops/linear/mma.cu", name, epilogue.source),
            product.blocks(tile),
            (*product.fields(tile, pitches), *_window_fields(problem)),
            tile.threads,
            shared_bytes=product.shared_bytes(tile),
        )
        given, names = named_slices(problem.operands), ("x", "w", "bias", "residual", "gate", "y")
        launches.add(launch, *(given.get(each, given["y"]) for each in names))
        launches.engine = str(self)
        return Built.of(launches, str(self))


def _window_fields(problem: ConvProblem) -> list[int]:
    """Return the numbers that `ConvLaunch` has after those of `Launch`."""
    x, w, y, geometry = problem.x, problem.w, problem.y, problem.geometry
    fields = [n for count in (w.shape[1], w.shape[-1]) for n in (count, divider(count))]
    fields += _UNIT_AXIS * (4 - len(x.shape))
    steps = zip(geometry.stride, geometry.dilation, geometry.padding, strict=True)
    for axis, (stride, dilation, (before, _)) in enumerate(steps, 2):
        origin = geometry.flip * (w.shape[axis] - 1) * dilation - before
        fields += y.shape[axis], divider(y.shape[axis]), x.shape[axis], origin, stride
        fields += -dilation if geometry.flip else dilation, x.strides[axis]
    return fields


def _pixels(spec: Spec) -> Spec:
    """Move the channels to the last axis."""
    return spec.permuted((0, *range(2, len(spec.shape)), 1))


def _has_channel_vectors(spec: Spec) -> bool:
    return widest_vector(spec, 1) % VECTOR == 0
