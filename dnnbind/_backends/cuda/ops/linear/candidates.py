"""A dense layer's candidates: our own kernel, cuBLASLt, and cuBLAS with an epilogue kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from dnnbind._backends.cuda.jit.compile import WORTH_COMPILING
from dnnbind._backends.cuda.jit.launch import ceil_div
from dnnbind._backends.cuda.ops.linear import gemm
from dnnbind._backends.cuda.ops.linear.base import LinearCandidate
from dnnbind._backends.cuda.ops.linear.staging import Operands, Staging, as_matrix, transposed
from dnnbind._backends.cuda.ops.matmul import MAX_WORKSPACE, add_product
from dnnbind._backends.cuda.planning.candidate import Built, Candidate, OnlyCandidate
from dnnbind._backends.cuda.planning.launch_list import LaunchList, named_slices
from dnnbind._backends.cuda.planning.select import Search
from dnnbind._core.dtypes import UINT8, accumulator_dtype, is_half
from dnnbind._core.elementwise.activations import activate
from dnnbind._core.elementwise.expression import apply, inputs_for, total
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.linear import GatedLinearProblem, LinearProblem
from dnnbind._core.spec import packed_spec
from dnnbind.bindings.cublaslt._linear import Linear
from dnnbind.errors import NotSupportedError, OutOfMemoryError

# cuBLASLt counts in 32 bits in places, so larger tensors go to cuBLAS's 64-bit functions.
_LARGEST_FOR_CUBLASLT = 2**31 - 1
# Measured on an H200, in the time that an SM takes for 64 rows of a tile and one step of the depth:
# the share by which such low tiles are slower, an activation's pass over a tile, and its launch.
_LOW_TILE_PENALTY, _PASS_COST, _LAUNCH_COST = 0.12, 400, 300


def candidates(problem: LinearProblem, search: Search) -> Iterator[Candidate]:
    """Yield the candidates. The own kernel comes first where it saves a pass over the result."""
    problem = problem.in_memory_order()
    if not (problem.result.size and problem.terms):
        yield _only(problem)
    else:
        yield from _plain(problem, search)


def gated_candidates(problem: GatedLinearProblem, search: Search) -> Iterator[Candidate]:
    """Yield the candidates of a gated layer."""
    problem = problem.in_memory_order()
    if not (problem.result.size and problem.terms):
        yield _only(problem)
        return
    product = packed_spec(problem.x.shape, problem.x.dtype, None)
    for plain in _plain(problem.ungated(product), search):
        yield _GateFirst(problem, plain)


def _only(problem: LinearProblem) -> Candidate:
    """Return the candidate of a problem that multiplies nothing."""
    given = named_slices(problem.operands)
    return OnlyCandidate(functools.partial(_Unfused(problem).add, given=given))


def _plain(problem: LinearProblem, search: Search) -> Iterator[LinearCandidate]:
    gpu, engine, own = search.gpu.properties, search.policy.engine, []
    if reason := gemm.objection(problem, gpu):
        search.report.refuse("direct", reason)
    elif engine != "cudnn":
        heights = sorted((2, 1), key=functools.partial(_own_cost, problem, gpu.multiprocessors))
        own = [gemm.Gemm(problem, slabs) for slabs in heights]
    libraries = [_CublasLt(problem), _Unfused(problem)]
    is_first = engine == "direct" or (own and _own_wins(problem, gpu.multiprocessors))
    yield from (*own, *libraries) if is_first else (*libraries, *own)


def _own_wins(problem: LinearProblem, multiprocessors: int) -> bool:
    has_wide_bias = problem.bias and problem.bias.dtype != problem.x.dtype
    saves_pass = has_wide_bias or _fused_activation(problem) != problem.activation
    is_large = problem.result.size * problem.terms >= WORTH_COMPILING
    waves = gemm.tiles(problem, 1) / multiprocessors  # cuBLASLt has tiles to fill every wave
    unfused = waves * (problem.terms + _PASS_COST) + _LAUNCH_COST
    own = min(_own_cost(problem, multiprocessors, slabs) for slabs in (1, 2))
    return bool(saves_pass and is_large and own < unfused)


def _own_cost(problem: LinearProblem, multiprocessors: int, slabs: int) -> float:
    waves = ceil_div(gemm.tiles(problem, slabs), multiprocessors)
    return waves * problem.terms * (slabs if slabs > 1 else 1 + _LOW_TILE_PENALTY)


def _fused_activation(problem: LinearProblem) -> str | None:
    """Return the activation, if cuBLASLt has it. Its tanh is only as accurate as a half type."""
    if problem.activation == "gelu_tanh" and is_half(problem.x.dtype):
        return "gelu_tanh"
    return "relu" if problem.activation == "relu" else None


class _GateFirst(LinearCandidate):
    def __init__(self, problem: GatedLinearProblem, plain: LinearCandidate) -> None:
        super().__init__(problem)
        self._plain = plain

    def __str__(self) -> str:
        return f"multiply, then {self._plain}"

    def add(self, launches: LaunchList, given: Operands) -> Built | str:
        left, x = dict(given), given["x"]
        factors = x, left.pop("gate")
        left["x"] = launches.scratch(packed_spec(x.spec.shape, x.spec.dtype, None))
        product = apply("multiply", *inputs_for(*(each.spec for each in factors)))
        launches.elementwise(product, factors, left["x"])
        built = self._plain.add(launches, left)
        return built if isinstance(built, str) else built._replace(engine=str(self))


class _CublasLt(LinearCandidate):
    def __str__(self) -> str:
        return "cublasLt"

    def add(self, launches: LaunchList, given: Operands) -> Built | str:
        problem, policy, context = self._problem, launches.policy, launches.gpu.context
        if problem.bias and problem.bias.dtype != problem.x.dtype:
            return "takes a bias only in the dtype of x"
        spans = (max(s.size, s.reach[1] // s.dtype.itemsize) for s in problem.operands.values())
        if max(spans) > _LARGEST_FOR_CUBLASLT:
            return "a tensor spans 2**31 elements or more"
        x, w, bias, residual, y = staging = Staging.of(launches, given, aligned=False)
        fused = _fused_activation(problem)
        room = min(max(policy.workspace_limit - launches.workspace_bytes, 0), MAX_WORKSPACE)
        matrices = x.spec, w.spec, residual and residual.spec, y.spec
        try:
            handle = launches.gpu.cublas().ptr
            product = Linear(
                handle, matrices, bool(bias), fused, tf32=policy.tf32, workspace_limit=room
            )
        except NotSupportedError:
            return "offers no algorithm"

        def run(pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
            try:
                context.call(product.run, pointers, stream)
            except OutOfMemoryError as error:  # no memory to load a kernel's code
                context.make_room_or_raise(error)
                run(pointers, stream, scalars)

        slices = list(filter(None, staging))
        if product.workspace_bytes:
            slices.append(launches.scratch(packed_spec((product.workspace_bytes,), UINT8, None)))
        launches.add(run, *slices)
        return staging.finish(launches, given, str(self), None if fused else problem.activation)


class _Unfused(LinearCandidate):
    def __str__(self) -> str:
        return "cublas"

    def add(self, launches: LaunchList, given: Operands) -> Built:
        problem = self._problem
        terms = [given[name] for name in ("bias", "residual") if name in given]
        result, dtype = given["result"], accumulator_dtype(problem.x.dtype)
        launches.engine = str(self)
        if result.spec.size and problem.terms:
            x, w = (as_matrix(launches, name, given[name], aligned=False) for name in "xw")
            sums = launches.scratch(packed_spec((x.spec.shape[0], w.spec.shape[0]), dtype, None))
            add_product(launches, (x, w.seen_as(transposed(w.spec)), sums), alpha=1, beta=0)
            terms.insert(0, sums.seen_as(packed_spec(result.spec.shape, dtype, None)))
        if result.spec.size:
            value = total(inputs_for(*(term.spec for term in terms)), dtype)
            launches.elementwise(activate(problem.activation, value), terms, result)
        return Built.counted(launches)
