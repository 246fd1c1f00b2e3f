"""A dense layer by cuBLASLt, or by cuBLAS with an epilogue kernel."""

from __future__ import annotations

from dnnbind._backends.cuda.ops.linear.base import LinearCandidate
from dnnbind._backends.cuda.ops.linear.staging import Operands, Staging, as_matrix
from dnnbind._backends.cuda.ops.matmul import MAX_WORKSPACE, add_product
from dnnbind._backends.cuda.planning.candidate import Built
from dnnbind._backends.cuda.planning.launch_list import LaunchList
from dnnbind._core.dtypes import UINT8, accumulator_dtype, is_half
from dnnbind._core.elementwise.activations import activate
from dnnbind._core.elementwise.expression import inputs_for, total
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.linear import LinearProblem
from dnnbind._core.spec import packed_spec
from dnnbind.bindings.cublaslt._linear import Linear
from dnnbind.errors import NotSupportedError, OutOfMemoryError

# cuBLASLt counts in 32 bits in places, so larger tensors go to cuBLAS's 64-bit functions.
_LARGEST_FOR_CUBLASLT = 2**31 - 1


def fused_activation(problem: LinearProblem) -> str | None:
    """Return the activation, if cuBLASLt has it. Its tanh is only as accurate as a half type."""
    if problem.activation == "gelu_tanh" and is_half(problem.x.dtype):
        return "gelu_tanh"
    return "relu" if problem.activation == "relu" else None


class CublasLt(LinearCandidate):
    """One launch, and a second for an activation that cuBLASLt lacks."""

    def __str__(self) -> str:
        return "cublasLt"

    def add(self, launches: LaunchList, given: Operands) -> Built | str:
        problem, policy, context = self._problem, launches.policy, launches.gpu.context
        if problem.bias and problem.bias.dtype != problem.x.dtype:
            return "takes a bias only in the dtype of x"
        spans = (max(s.size, s.reach[1] // s.dtype.itemsize) for s in problem.operands.values())
        if max(spans) > _LARGEST_FOR_CUBLASLT:
            return "a tensor spans 2**31 elements or more"
        staging = Staging.of(launches, given, aligned=False, transposable=True)
        x, w, bias, residual, y = staging
        fused = fused_activation(problem)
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


class Unfused(LinearCandidate):
    """cuBLAS's product in the accumulator's dtype, and an epilogue kernel."""

    def __str__(self) -> str:
        return "cublas"

    def add(self, launches: LaunchList, given: Operands) -> Built:
        problem = self._problem
        terms = [given[name] for name in ("bias", "residual") if name in given]
        result, dtype = given["result"], accumulator_dtype(problem.x.dtype)
        launches.engine = str(self)
        if result.spec.size and problem.terms:
            x, w = (
                as_matrix(launches, name, given[name], aligned=False, transposable=True)
                for name in "xw"
            )
            sums = launches.scratch(packed_spec((x.spec.shape[0], w.spec.shape[0]), dtype, None))
            add_product(launches, (x, w.seen_as(w.spec.transposed()), sums), alpha=1, beta=0)
            terms.insert(0, sums.seen_as(packed_spec(result.spec.shape, dtype, None)))
        if result.spec.size:
            value = total(inputs_for(*(term.spec for term in terms)), dtype)
            launches.elementwise(activate(problem.activation, value), terms, result)
        return Built.counted(launches)
