"""Recurrent layers: one product for the inputs of all steps, and then a launch for each step."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.codegen import functor
from dnnbind._backends.cuda.jit.launch import THREADS, WARP, KernelLaunch, ceil_div, template
from dnnbind._backends.cuda.ops.linear.staging import as_matrix
from dnnbind._backends.cuda.ops.matmul import add_product
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, named_slices
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import INT64, accumulator_dtype
from dnnbind._core.elementwise.activations import activate
from dnnbind._core.elementwise.expression import inputs_for
from dnnbind._core.problems.recurrent import RecurrentProblem
from dnnbind._core.spec import Spec, packed_spec

_FILE = "ops/recurrent.cu"
# The samples for which a warp reads its rows of r once.
_TILE = 4
# Small blocks spread a small layer over more multiprocessors.
_STEP_THREADS = 128
# The operands that the kernels take with any strides, in the order of `Launch`.
_STRIDED = (
    "r",
    "bias",
    "recurrent_bias",
    "h",
    "c",
    "lengths",
    "peepholes",
    "y",
    "last_h",
    "last_c",
)


def recurrent(launches: LaunchList, problem: RecurrentProblem) -> None:
    """Append the first state, the product and the steps. Planning takes as long for any T."""
    given, dtype = named_slices(problem.operands), problem.x.dtype
    steps, (passes, batch, units) = problem.x.shape[0], problem.last_h.shape
    if steps and units > 1 and problem.r.strides[2] != 1:
        given["r"] = launches.copy(launches.row_major(given["r"]), given["r"])
    wide = accumulator_dtype(dtype)
    planes = 4 if problem.resets_first else 3 if problem.last_c else 2
    state = launches.scratch(packed_spec((planes, passes, batch, units), wide, None))
    ends = launches.scratch(packed_spec((batch,), INT64, None))
    shape = steps * batch, passes * problem.r.shape[1]
    projected = launches.scratch(packed_spec(shape, wide, None))

    # The kernels never use the address of an operand that is absent.
    slices = projected, state, ends, *(given.get(name, state) for name in _STRIDED)
    layouts = (_layout(given[name].spec if name in given else None) for name in _STRIDED)
    sizes = [steps, passes, batch, units, problem.direction == "reverse"]
    sizes += (field for layout in layouts for field in layout)

    name = template("first_state", dtype, problem.lengths.dtype if problem.lengths else "int32")
    blocks = ceil_div(problem.last_h.size, THREADS)
    first = KernelLaunch(launches.compiler(_FILE, name), blocks, sizes, scalars="16x")
    launches.add(first, *slices)
    if steps:
        _project(launches, given["x"], given["w"], projected)
        launches.add_steps(_step_kernels(launches, problem, sizes), steps, *slices)


def _project(launches: LaunchList, x: BufferSlice, w: BufferSlice, projected: BufferSlice) -> None:
    """Append ``x @ w.T``, for all steps and both directions."""
    if not x.spec.size:
        launches.clear(projected)
        return
    x, w = as_matrix(launches, "x", x, aligned=False), as_matrix(launches, "w", w, aligned=False)
    add_product(launches, (x, w.seen_as(w.spec.transposed()), projected), alpha=1, beta=0)


def _step_kernels(
    launches: LaunchList, problem: RecurrentProblem, sizes: list[int]
) -> list[KernelLaunch]:
    """Return the launches of one step."""
    functors = [functor(activate(each, *inputs_for(problem.x)), 1) for each in problem.activations]
    generated = "\n".join(dict.fromkeys(each.source for each in functors))
    types = problem.x.dtype, _TILE, *(each.name for each in functors)
    cells = ("GRU_GATES", "GRU_STATE") if problem.resets_first else (problem.cell.upper(),)
    kernels = (launches.compiler(_FILE, template("step", c, *types), generated) for c in cells)
    passes, batch, units = problem.last_h.shape
    blocks = ceil_div(passes * ceil_div(batch, _TILE) * units * WARP, _STEP_THREADS)
    return [KernelLaunch(kernel, blocks, sizes, _STEP_THREADS, "qd") for kernel in kernels]


def _layout(spec: Spec | None) -> Shape:
    """Return the fields of the struct `Layout`."""
    return (spec.dtype.itemsize, *spec.strides, 0, 0)[:4] if spec else (0,) * 4
