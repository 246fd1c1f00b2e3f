"""A fixed list of launches over buffer slices, with its temporaries in the workspace."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dnnbind._backends.base import Run
from dnnbind._backends.cuda.jit.compile import Compiler
from dnnbind._backends.cuda.jit.elementwise import elementwise_kernel
from dnnbind._backends.cuda.jit.launch import KernelLaunch
from dnnbind._core.dtypes import bits_dtype
from dnnbind._core.elementwise.expression import Constant, Expression, inputs_for
from dnnbind._core.options import Policy
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import Spec, aligned, packed_spec
from dnnbind.bindings._handle import SharedHandle
from dnnbind.bindings.cuda._context import Context
from dnnbind.bindings.cuda._driver import DeviceProperties

if TYPE_CHECKING:
    from dnnbind._backends.cuda.cudnn.engines import Cudnn

#: The slot of the scratch memory, which comes after the operands'.
WORKSPACE = -1


class Gpu(NamedTuple):
    """What lowerings may use. A library is loaded when its function is first called."""

    properties: DeviceProperties
    context: Context
    compiler: Compiler
    cudnn: Callable[[], Cudnn]
    cublas: Callable[[], SharedHandle]


class BufferSlice(NamedTuple):
    """A tensor within one of a call's addresses: an operand's, or the workspace's."""

    slot: int
    spec: Spec
    offset: int = 0

    def seen_as(self, spec: Spec) -> BufferSlice:
        return self._replace(spec=spec)


def operand_slices(*specs: Spec | None) -> list[BufferSlice]:
    """Return the slices of a problem's inputs and results, leaving out those that it lacks."""
    return [BufferSlice(slot, spec) for slot, spec in enumerate(filter(None, specs))]


def named_slices(operands: Mapping[str, Spec]) -> dict[str, BufferSlice]:
    """Like `operand_slices`, by name."""
    return dict(zip(operands, operand_slices(*operands.values()), strict=True))


class LaunchList:
    """Starts empty, and is filled by the lowering of a problem with so many `operands`."""

    def __init__(self, gpu: Gpu, policy: Policy, operands: int) -> None:
        self.gpu = gpu
        self.compiler = gpu.compiler
        self.policy = policy
        #: What does the main work.
        self.engine = "direct"
        self.workspace_bytes = 0
        self._operands = operands
        self._launches: list[tuple[Run, list[int], list[int]]] = []
        #: The launches that `add_steps` makes besides its one entry.
        self._repeats = 0

    def __len__(self) -> int:
        return len(self._launches) + self._repeats

    def add(self, work: Run | KernelLaunch, *slices: BufferSlice) -> None:
        """Append work on the addresses of these slices. It gets all of the call's scalars."""
        run = work.bind(len(slices)) if isinstance(work, KernelLaunch) else work
        self._launches.append((run, [s.slot for s in slices], [s.offset for s in slices]))

    def add_on_operands(self, kernel: KernelLaunch, slots: list[int]) -> None:
        """Like `add`, for whole operands. With thousands of them, slices take too long to make."""
        self._launches.append((kernel.bind(len(slots)), slots, []))

    def add_steps(self, kernels: Sequence[KernelLaunch], steps: int, *slices: BufferSlice) -> None:
        """Append the kernels in turn, once or more. The step's number precedes their scalars."""
        runs = [kernel.bind(len(slices)) for kernel in kernels]
        self.add(functools.partial(_run_steps, runs, steps), *slices)
        self._repeats += steps * len(runs) - 1

    def scratch(self, spec: Spec) -> BufferSlice:
        """Reserve room for a dense tensor."""
        room = BufferSlice(WORKSPACE, spec, self.workspace_bytes)
        self.workspace_bytes += aligned(spec.nbytes)
        return room

    def row_major(self, given: BufferSlice) -> BufferSlice:
        """Return `given` if it is packed in row-major order, else room for a copy that is."""
        spec = given.spec
        if spec.is_packed(False):
            return given
        return self.scratch(packed_spec(spec.shape, spec.dtype, None))

    def elementwise(
        self, expression: Expression, inputs: Sequence[BufferSlice], result: BufferSlice
    ) -> None:
        """Append the kernel for an expression. The inputs broadcast, and may be `result`."""
        problem = ElementwiseProblem.of(expression, [each.spec for each in inputs], result.spec)
        self.add(elementwise_kernel(self.compiler, problem), *inputs, result)

    def copy(self, dst: BufferSlice, src: BufferSlice) -> BufferSlice:
        """Append a copy, unless there is nothing to copy. Returns `dst`."""
        if dst != src and dst.spec.size:
            self.elementwise(inputs_for(src.spec)[0], [src], dst)
        return dst

    def clear(self, dst: BufferSlice) -> None:
        """Append the writing of zeros."""
        bits = bits_dtype(dst.spec.dtype)
        self.elementwise(Constant(0, bits), [], dst.seen_as(dst.spec.viewed_as(bits)))

    def bind(self) -> Run:
        """Return the function that runs the list. A single launch usually is that function."""
        every_slot = [*range(self._operands), *[WORKSPACE] * bool(self.workspace_bytes)]
        launches = []
        for run, slots, offsets in self._launches:
            if len(self) == 1 and slots == every_slot and not any(offsets):
                return run
            launches.append((run, _addresses(slots, offsets)))
        return functools.partial(_run_all, launches)


_Addresses = Callable[[tuple[int, ...]], tuple[int, ...]]


def _addresses(slots: list[int], offsets: list[int]) -> _Addresses:
    """Return the function from a call's addresses to a launch's."""
    pick: _Addresses = operator.itemgetter(*slots) if slots[1:] else lambda all: (all[slots[0]],)
    if not any(offsets):
        return pick
    return lambda pointers: tuple(map(operator.add, pick(pointers), offsets))


def _run_steps(
    runs: list[Run], steps: int, pointers: tuple[int, ...], stream: int, scalars: Scalars
) -> None:
    for step in range(steps):
        for run in runs:
            run(pointers, stream, (step, *scalars))


def _run_all(
    launches: list[tuple[Run, _Addresses]], pointers: tuple[int, ...], stream: int, scalars: Scalars
) -> None:
    for run, addresses in launches:
        run(addresses(pointers), stream, scalars)
