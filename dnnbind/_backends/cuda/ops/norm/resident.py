"""Norms in one pass over memory, for slices that fit a thread group's registers."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from dnnbind._backends.cuda.jit.codegen import Functor, functor
from dnnbind._backends.cuda.jit.indexing import Axes, operand
from dnnbind._backends.cuda.jit.launch import (
    SECTOR_BYTES,
    SMALL_PROBLEM,
    KernelLaunch,
    ceil_div,
    index_type,
    template,
)
from dnnbind._backends.cuda.jit.thread_groups import form_thread_groups, groups_along, reads_across
from dnnbind._backends.cuda.ops.norm.moments import add_parameter_sums, type_of
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList
from dnnbind._core.dtypes import accumulator_dtype
from dnnbind._core.elementwise.activations import activate_for, activation_gradient
from dnnbind._core.elementwise.expression import Expression, Input, apply
from dnnbind._core.problems.norm import Norm
from dnnbind._core.spec import packed_spec

_FILE = "ops/norm/resident.cu"
# These are read or written in whole chunks. The others may have any strides.
_STREAMED = ("dy", "x", "result", "total")
# A thread of the gradient holds x, dy and two sums, in 128 registers.
_GRADIENT_WORDS, _GRADIENT_THREADS_PER_SM = 24, 512


class _Operands:
    """A kernel's operands, and its thread groups. Those that are absent are never read."""

    def __init__(
        self,
        norm: Norm,
        given: Mapping[str, BufferSlice],
        names: Sequence[str],
        held: int = 1,
        full: bool = False,
    ) -> None:
        first = given[names[0]]
        absent = first.seen_as(first.spec.restrided((), ()))
        self.slices = [given.get(name, absent) for name in names]
        self.specs = specs = [each.spec.broadcast(norm.shape) for each in self.slices]
        self.kept, self.sliced = Axes.of(specs, norm.kept_axes), Axes.of(specs, norm.axes)
        streamed = [i for i, name in enumerate(names) if name in _STREAMED and name in given]
        kept, sliced = (
            Axes(axes.shape, tuple(axes.strides[i] for i in streamed))
            for axes in (self.kept, self.sliced)
        )
        data = [specs[i] for i in streamed]
        if reads_across(kept, sliced) or sliced.size == 1:
            self.groups = form_thread_groups(kept, sliced, data, held=held)
        else:  # a small problem needs its threads more than bytes in flight
            full &= first.spec.size >= SMALL_PROBLEM
            self.groups = groups_along(kept, sliced, data, held, full=full)
        is_across = self.groups.reading == "ACROSS"
        #: The axes along which chunks lie, and the others.
        self._axes = (self.kept, self.sliced) if is_across else (self.sliced, self.kept)
        chunked = self._axes[0].chunked(self.groups.width)
        self._chunked = (chunked, self.sliced) if is_across else (self.kept, chunked)

    def operand(self, position: int) -> str:
        strides = self._axes[0].strides[position] + self._axes[1].strides[position]
        return operand(self.specs[position], strides, self.groups.width)

    @property
    def indexing(self) -> tuple[object, ...]:
        """The kernels' last template arguments."""
        return index_type(*self.specs), self.groups.name, self.kept.rank, self.sliced.rank

    @property
    def sizes(self) -> tuple[int, ...]:
        kept, sliced = self._chunked
        return *self._axes[0].inner_strides, *kept.fields, *sliced.fields

    def add(self, launches: LaunchList, name: str, functors: str) -> None:
        """Append the kernel that gives each slice a group."""
        kernel, groups = launches.compiler(_FILE, name, functors), self.groups
        launch = KernelLaunch(kernel, groups.blocks, self.sizes, groups.threads, scalars="d")
        launches.add(launch, *self.slices)

    @property
    def suit_registers(self) -> bool:
        """Whether a group holds its slice, and reads it in whole sectors or from the cache."""
        groups, x = self.groups, self.specs[0]
        is_scattered = (
            self.sliced.rank > 1 and self.sliced.shape[0] * x.dtype.itemsize < SECTOR_BYTES
        )
        wastes_sectors = groups.reading == "ALONG" and is_scattered and x.size >= SMALL_PROBLEM
        return groups.rounds == 1 and not wastes_sectors


def add_norm(launches: LaunchList, norm: Norm, given: Mapping[str, BufferSlice]) -> bool:
    """Append the forward kernel, which adds any residual; or return false if it does not suit."""
    last = ("residual", "total") if "residual" in given else ("mean", "var")
    operands = _Operands(norm, given, ("x", "scale", "bias", "result", *last), full=True)
    if not operands.suit_registers:
        return False
    dtype = given["x"].spec.dtype
    value, scale, bias = (Input(position, accumulator_dtype(dtype)) for position in range(3))
    epilogue = functor(
        activate_for(dtype, norm.activation, _affine(given, value, scale, bias)), inputs=3
    )
    common = dtype, operands.operand(1), operands.operand(2), *operands.indexing
    if "residual" in given:
        kind = "total" in given, operands.operand(4)
        name = template("add_norm", epilogue.name, norm.centered, *kind, *common)
    else:
        name = template("norm", epilogue.name, norm.centered, type_of(given.get("mean")), *common)
    operands.add(launches, name, epilogue.source)
    return True


def add_batch_gradient(launches: LaunchList, norm: Norm, given: Mapping[str, BufferSlice]) -> bool:
    """Append the kernel of a batch norm's gradients; or return false if the slices are too long."""
    names = "dy", "x", "scale", "bias", "result", "dscale", "dbias"
    if not (operands := _Operands(norm, given, names, held=2, full=True)).suit_registers:
        return False
    dtype = given["x"].spec.dtype
    dy, *forward = (Input(position, accumulator_dtype(dtype)) for position in range(4))
    gradient = functor(activation_gradient(norm.activation, dy, _affine(given, *forward)), inputs=4)
    scaled = _scaled(given)
    kind = gradient.name, scaled.name, type_of(given.get("dscale")), type_of(given.get("dbias"))
    types = dtype, operands.operand(2), operands.operand(3)
    name = template("batch_norm_gradient", *kind, *types, *operands.indexing)
    operands.add(launches, name, f"{gradient.source}\n{scaled.source}")
    return True


def add_layer_gradient(launches: LaunchList, norm: Norm, given: Mapping[str, BufferSlice]) -> bool:
    """Append a layer norm's gradients; or return false if the slices are too long."""
    names = "dy", "x", "scale", "result"
    # A small problem's time is its launches and the sum of the blocks' partial results, which
    # fewer threads with two vectors each keep short.
    held = 2 if given["x"].spec.size < SMALL_PROBLEM else 1
    operands = _Operands(norm, given, names, held=held)
    if operands.groups.threads > _GRADIENT_THREADS_PER_SM:
        operands = _Operands(norm, given, names, full=True)
    dy, groups = given["dy"].spec, operands.groups
    words = groups.items * groups.width * ceil_div(dy.dtype.itemsize, 4)
    fits = words <= _GRADIENT_WORDS and groups.threads <= _GRADIENT_THREADS_PER_SM
    if not (fits and operands.suit_registers):
        return False
    real, has_parameters = accumulator_dtype(dy.dtype), "scale" in given or "bias" in given
    scaled = _scaled(given)
    kind = scaled.name, norm.centered, has_parameters, dy.dtype, operands.operand(2)
    name = template("layer_norm_gradient", *kind, *operands.indexing)
    kernel = launches.compiler(_FILE, name, scaled.source)
    blocks, shares = groups.blocks, given["dy"]
    if has_parameters:
        per_sm = _GRADIENT_THREADS_PER_SM // groups.threads
        blocks = min(blocks, per_sm * launches.gpu.properties.multiprocessors)
        shares = launches.scratch(packed_spec((blocks, norm.length, 2), real, None))
    launch = KernelLaunch(kernel, blocks, operands.sizes, groups.threads, scalars="d")
    launches.add(launch, *operands.slices, shares)
    if has_parameters:
        row = dy.packed(None, real, norm.shape_of(norm.axes))
        pairs = shares.seen_as(row.restrided(row.shape, tuple(2 * s for s in row.strides)))
        add_parameter_sums(launches, given, pairs, Axes((blocks, 1), ((2 * norm.length, 0),)))
    return True


def _affine(given: Container[str], *arguments: Expression) -> Expression:
    """Return a value times the scale, plus the bias, as far as those are `given`."""
    value, scale, bias = arguments
    value = apply("multiply", value, scale) if "scale" in given else value
    return apply("add", value, bias) if "bias" in given else value


def _scaled(given: Mapping[str, BufferSlice]) -> Functor:
    """Return the functor that multiplies a value by the scale, if there is one."""
    value, scale = (Input(i, accumulator_dtype(given["x"].spec.dtype)) for i in range(2))
    return functor(apply("multiply", value, scale) if "scale" in given else value, inputs=2)
