"""The launches of moments.cu: a norm's sums, for slices of any length."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dnnbind._backends.cuda.jit.codegen import functor
from dnnbind._backends.cuda.jit.indexing import Axes, coarse_width, divider, operand
from dnnbind._backends.cuda.jit.launch import (
    THREADS,
    WARP,
    KernelLaunch,
    ceil_div,
    even_share,
    index_type,
    power_of_two,
    template,
)
from dnnbind._backends.cuda.jit.thread_groups import reads_across
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import accumulator_dtype
from dnnbind._core.elementwise.expression import Expression
from dnnbind._core.problems.norm import Norm
from dnnbind._core.spec import FULL_ALIGNMENT, aligned, packed_spec

_FILE = "ops/norm/moments.cu"
#: The numbers in a `Moments` of moments.cu, without and with a gradient; and where g's sum is.
_STATE_NUMBERS, _GRADIENTS_AT = {False: 4, True: 8}, 4
# A chunk across cells needs a state for each element, in registers and in shared memory.
_STATE_BYTES_ACROSS = 16
_BYTES_IN_FLIGHT, _MAX_ITEMS, _MAX_LANES = 64, 8, 16
# Enough blocks to reach every SM, and to fill them. They are constants so that the summation order
# is the same on all GPUs.
_FEW_BLOCKS, _ENOUGH_BLOCKS = 256, 512
# Below the first many rounds of loads a thread spends its time on merging, and above the second its
# sums lose precision.
_AMORTIZING_ROUNDS, _MAX_ROUNDS = 8, 32


class Moments(NamedTuple):
    """The partial sums of a first pass."""

    #: (*cells, parts, numbers), row-major. The cells have the norm's axes.
    states: BufferSlice
    has_gradient: bool

    @property
    def cell_shape(self) -> Shape:
        return self.states.spec.shape[:-2]

    @property
    def parts(self) -> int:
        return self.states.spec.shape[-2]


class Coefficients(NamedTuple):
    """The planes that the kernel `coefficients` writes. The last two are a gradient's."""

    center: BufferSlice
    gain: BufferSlice
    offset: BufferSlice
    slope: BufferSlice
    base: BufferSlice


def add_moments(
    launches: LaunchList,
    norm: Norm,
    cell_axes: Shape,
    inputs: Sequence[BufferSlice],
    x: Expression,
    g: Expression | None = None,
    *,
    centered: bool,
) -> Moments:
    """Append the sums of `x` and `g` over all other axes than `cell_axes`.

    The first input has the norm's whole shape, and its memory order guides the threads.
    """
    specs = [each.spec.broadcast(norm.shape) for each in inputs]
    cell_shape, real = norm.shape_of(cell_axes), accumulator_dtype(specs[0].dtype)
    numbering = packed_spec(cell_shape, real, None).broadcast(norm.shape)
    cells, inner = (
        Axes.of([*specs, numbering], a) for a in (cell_axes, norm.other_axes(cell_axes))
    )
    across = inner.size == 1 or reads_across(cells, inner)
    along, others = (cells, inner) if across else (inner, cells)
    width = along.widest_chunk(specs[:1], others.strides[0])
    itemsize = specs[0].dtype.itemsize
    widest = _STATE_BYTES_ACROSS // real.itemsize if across else FULL_ALIGNMENT // itemsize
    width = coarse_width(width, widest, itemsize)
    streams = sum(each.spec.shape == norm.shape for each in inputs[:2])
    items = min(_BYTES_IN_FLIGHT // (streams * width * itemsize), _MAX_ITEMS)
    terms = [
        operand(spec, along.strides[k] + others.strides[k], width, not any(strides))
        for k, (spec, strides) in enumerate(zip(specs, inner.strides, strict=False))
    ]

    cells, inner = (cells.chunked(width), inner) if across else (cells, inner.chunked(width))
    lanes, members = _tile(cells.size, inner.size, items, across)
    tiles, span = ceil_div(cells.size, lanes), members * items
    rounds = ceil_div(inner.size, span)
    few, enough = (ceil_div(rounds, max(n // tiles, 1)) for n in (_FEW_BLOCKS, _ENOUGH_BLOCKS))
    span *= min(max(enough, min(few, _AMORTIZING_ROUNDS)), _MAX_ROUNDS)
    parts = ceil_div(inner.size, span)
    states = packed_spec((*cell_shape, parts, _STATE_NUMBERS[g is not None]), real, None)
    cells = cells._replace(
        strides=(*cells.strides[:-1], tuple(parts * s for s in cells.strides[-1]))
    )

    functors = [functor(each, len(inputs)) for each in (x, g) if each]
    names = functors[0].name, functors[1].name if g else "void"
    tiling = index_type(*specs, states), across, width, items, cells.rank, inner.rank
    positions = template("Inputs", *range(len(inputs)))
    name = template("moments", *names, centered, real, *tiling, positions, *terms)
    kernel = launches.compiler(_FILE, name, "\n".join(sorted({each.source for each in functors})))
    chunk_strides = *along.inner_strides[:-1], parts * along.inner_strides[-1]
    sizes = lanes, members, tiles, divider(tiles), span, *chunk_strides
    moments = Moments(launches.scratch(states), g is not None)
    launch = KernelLaunch(kernel, tiles * parts, (*sizes, *cells.fields, *inner.fields))
    launches.add(launch, *inputs, moments.states)
    return moments


def add_coefficients(
    launches: LaunchList,
    norm: Norm,
    moments: Moments,
    scale: BufferSlice | None,
    bias: BufferSlice | None,
    results: Sequence[BufferSlice | None] = (None, None),
) -> Coefficients:
    """Append the merging of each slice's moments. The parameters and results are per channel."""
    states, real = moments.states, moments.states.spec.dtype
    plane = packed_spec(moments.cell_shape, real, None)
    planes = [launches.scratch(plane) for _ in range(5 if moments.has_gradient else 3)]
    slices = math.prod(norm.shape_of(norm.kept_axes))
    cells, groups = plane.size // slices, 1 if norm.is_layer_norm else norm.shape[1]
    count = cells * moments.parts
    size = 1 if count == 1 else WARP if count <= 4 * WARP else THREADS
    vectors = scale, bias, *results
    types = map(type_of, vectors)
    name = template(
        "coefficients", norm.centered, moments.has_gradient, real, *types, index_type(plane), size
    )
    strides = (each.spec.strides[norm.parameter_axes[-1]] if each else 0 for each in vectors)
    sizes = (
        slices,
        cells,
        norm.length,
        groups,
        divider(groups),
        moments.parts,
        divider(moments.parts),
    )
    launch = KernelLaunch(
        launches.compiler(_FILE, name),
        ceil_div(slices, THREADS // size),
        (*sizes, *strides, aligned(plane.nbytes) // real.itemsize),
        scalars="d",
    )
    launches.add(launch, states, *(each or states for each in vectors), planes[0])
    return Coefficients(*(planes + planes)[:5])


def add_parameter_gradients(
    launches: LaunchList, norm: Norm, given: Mapping[str, BufferSlice], moments: Moments
) -> None:
    """Append the sums of the states' `gradients` and `products`, over samples and parts."""
    spec, shape = moments.states.spec, norm.shape_of(norm.parameter_axes)
    pairs, offset = spec.restrided(shape, spec.strides[:-2]).part(shape, _GRADIENTS_AT)
    samples = math.prod(moments.cell_shape) // pairs.size
    shares = Axes((moments.parts, samples), ((spec.strides[-2], spec.strides[0]),))
    source = BufferSlice(moments.states.slot, pairs, moments.states.offset + offset)
    add_parameter_sums(launches, given, source, shares)


def add_parameter_sums(
    launches: LaunchList, given: Mapping[str, BufferSlice], pairs: BufferSlice, shares: Axes
) -> None:
    """Append the sums into dbias and dscale. `pairs` is the first of each parameter's `shares`."""
    slices = [pairs, given.get("dbias", pairs), given.get("dscale", pairs)]
    parameters = Axes.of([each.spec for each in slices])
    members = min(power_of_two(ceil_div(shares.size, 8)), THREADS // min(parameters.size, 4))
    lanes = THREADS // members
    types = (type_of(given.get(name)) for name in ("dbias", "dscale"))
    whole = pairs.spec.restrided(
        pairs.spec.shape + shares.shape, pairs.spec.strides + shares.strides[0]
    )
    index = index_type(whole, *(each.spec for each in slices))
    name = template("sum_parameters", pairs.spec.dtype, *types, index, parameters.rank)
    sizes = lanes, members, *parameters.fields, *shares.fields
    launch = KernelLaunch(launches.compiler(_FILE, name), ceil_div(parameters.size, lanes), sizes)
    launches.add(launch, *slices)


def type_of(piece: BufferSlice | None) -> str:
    """Return the argument of statistics.cuh's `PerChannel`, for an operand that may be absent."""
    return piece.spec.dtype.name if piece else "void"


def _tile(cells: int, chunks: int, items: int, across: bool) -> tuple[int, int]:
    """Return the lanes and the members of a `Tile`, for so many `chunks` in each of the `cells`."""
    members = min(power_of_two(ceil_div(chunks, items)), THREADS)
    if not across:
        return THREADS // members, members
    lanes = even_share(cells, max(_MAX_LANES, THREADS // members))
    return lanes, THREADS // lanes
