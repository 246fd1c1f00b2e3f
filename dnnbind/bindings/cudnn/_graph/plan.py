"""A graph's execution plan, as users and the back end run it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dnnbind import errors
from dnnbind._core.bounded_cache import BoundedCache
from dnnbind._core.options import peek_options
from dnnbind._core.spec import BLOCK_ALIGNMENT
from dnnbind.bindings._library import answer_slot, pointer_argument
from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cuda._capture import check_captured, is_capturing
from dnnbind.bindings.cuda._memory import call_with_scratch
from dnnbind.bindings.cudnn._engines import ExecutionPlan
from dnnbind.bindings.cudnn._executor import VariantPack
from dnnbind.bindings.cudnn._graph import saved
from dnnbind.bindings.cudnn._graph.base import scalar_value
from dnnbind.bindings.cudnn._graph.buffers import READERS, check_fit, check_room, misplaced
from dnnbind.bindings.cudnn._graph.signature import Signature, fields_of
from dnnbind.bindings.cudnn._graph.tensors import GraphTensor, Storage
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._loading import library

# A pack takes 4 KB.
_MAX_PACKS = 1024
_UNCHECKED = object()


class BoundPlan(ExecutionPlan):
    """A graph's plan, as `Executor` runs it for the back end: unchecked, and with fixed scalars.

    Its arguments are the declared tensors, then any workspace, which holds the graph's own too.
    """

    def __init__(self, plan: ExecutionPlan, signature: Signature) -> None:
        super().__init__(plan.descriptor, plan.tensors)
        self.workspace_bytes += signature.workspace_bytes
        scalars = [each for each in signature.tensors if each._storage is Storage.SCALAR]
        self._signature, self._declared = signature, len(signature.tensors) - len(scalars)
        #: The variant packs point into these.
        self._scalars = [_bytes_of(each, each._value) for each in scalars]
        self._scalar_addresses = tuple(map(_address_of, self._scalars))

    def addresses(self, arguments: tuple[int, ...]) -> Sequence[int]:
        tensors, workspace = arguments[: self._declared], arguments[self._declared :] or (0,)
        return self._signature.pointers(tensors + self._scalar_addresses + workspace)


class Plan(Owner):
    """What `OperationGraph.build` returns. Like its handle, it is for one thread at a time."""

    def __init__(self, handle: Handle, plan: ExecutionPlan, signature: Signature) -> None:
        self._handle, self._plan, self._signature = handle, plan, signature
        self._own(plan.descriptor.ptr, None)
        self._workspace_bytes = signature.workspace_bytes + plan.workspace_bytes
        tensors = signature.tensors
        #: A launch's arguments before it has its memory. Those of scalars are their bytes.
        self._defaults: list[Any] = [
            *(_bytes_of(t, t._value) if t._storage is Storage.SCALAR else None for t in tensors),
            0,
        ]
        self._positions = {key: n for n, each in enumerate(tensors) for key in (each, each.name)}
        #: For each argument, the traits of the memory that last passed its check.
        self._checked: list[Any] = [_UNCHECKED] * len(self._defaults)
        self._alignments = [*(each._spec.alignment for each in tensors), BLOCK_ALIGNMENT]
        self._sizes = [*(each.nbytes for each in tensors), self._workspace_bytes]
        self._packs: BoundedCache[VariantPack] = BoundedCache(_MAX_PACKS)
        self._execute = library.unchecked("cudnnBackendExecute", keep_gil=False)
        self._handle_argument = pointer_argument(handle.ptr)
        self._context_slot, self._current_context = answer_slot()
        self._is_loaded = False

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a launch needs."""
        return self._workspace_bytes

    @property
    def tensors(self) -> dict[str, GraphTensor]:
        """The inputs, the outputs and the scalars, by name."""
        return {each.name: each for each in self._signature.tensors}

    def execute(self, buffers: Mapping[Any, Any], workspace: Any = None) -> None:
        """Queue the graph on the handle's stream.

        Args:
            buffers: The memory for each input and output, keyed by the tensor or its name. An array
                must have the tensor's dtype and strides. A scalar may be given a new number.
            workspace: At least `workspace_bytes` of GPU memory. By default, the handle's own.
        """
        handle = self._handle
        if not (self._ptr and handle._ptr) or peek_options().capturing:
            self._check_launchable()
        arguments, positions, checked = self._defaults.copy(), self._positions, self._checked
        try:
            items = buffers.items()
        except AttributeError:
            raise TypeError(f"buffers must be a dict, not {type(buffers).__name__}") from None
        for key, memory in items:
            if (n := positions.get(key)) is None:
                n = self._position(key)
            if arguments[n] is None:
                try:
                    arguments[n], traits = READERS[type(memory)].read(memory)
                except (TypeError, ValueError) as error:
                    raise type(error)(f"{self._signature.tensors[n]}: {error}") from None
                if traits != checked[n]:
                    self._check(n, memory, traits)
            else:
                arguments[n] = self._scalar(n, memory)
        if not self._workspace_bytes:
            workspace = None
        elif workspace is not None:
            arguments[-1], traits = READERS[type(workspace)].read(workspace)
            if traits != checked[-1]:
                self._check(-1, workspace, traits)
        elif ptr := handle._workspaces.address(self._workspace_bytes):
            arguments[-1] = ptr
        else:
            launch, stream = functools.partial(self.execute, buffers), handle._workspaces.stream()
            handle._context.call(call_with_scratch, launch, self._workspace_bytes, stream)
            return
        if (pack := self._packs.get(addresses := tuple(arguments))) is None:
            pack = self._packs.add(addresses, self._pack(arguments, buffers, workspace))
        context, execute = handle._context, self._execute
        context.get_current(self._context_slot)
        if self._current_context[0] != context.handle:
            execute = context.bound(execute)
        if status := execute(self._handle_argument, self._plan.argument, pack.argument):
            raise errors._CUDNN.failure(status, "cudnnBackendExecute")

    def save(self) -> bytes:
        """Return the plan as bytes for `load`, with any kernel that was compiled for it."""
        self._require_open()
        return saved.pack(self._handle._require_open(), self._signature, self._plan.saved())

    @classmethod
    def load(cls, handle: Handle, data: bytes) -> Plan:
        """Return a saved plan, without planning or compiling. It holds code, so trust its source.

        Its keys are the tensors' names, its own `tensors`, or those of a graph that was declared in
        the same way. Damaged bytes are a `ValueError`, and a plan for another model of GPU or
        version of cuDNN is a `NotSupportedError`.
        """
        if not isinstance(handle, Handle):
            raise TypeError(f"handle must be a cudnn.Handle, not {type(handle).__name__}")
        signature, text = saved.unpack(handle, bytes(memoryview(data)))
        restored = handle._context.call(ExecutionPlan.restore, handle, text, len(signature.places))
        plan = cls(handle, restored, signature)
        plan._is_loaded = True
        return plan

    def close(self) -> None:
        """Release the plan now. Closing twice does nothing."""
        super().close()
        self._packs.clear()
        self._plan.descriptor.close()

    def _check_launchable(self) -> None:
        self._require_open()
        stream = self._handle._require_open()._workspaces.stream()
        check_captured("work of this cuDNN handle", stream)

    def _position(self, key: Any) -> int:
        """Find a key that is not the plan's own."""
        if not isinstance(key, GraphTensor | str):
            raise TypeError(f"the keys are the graph's tensors or names, not {type(key).__name__}")
        if self._is_loaded and isinstance(key, GraphTensor):
            n = self._positions.get(key.name)
            if n is not None and fields_of(key) == fields_of(self._signature.tensors[n]):
                return n
        raise ValueError(
            f"{key!r} is no input, output or scalar of this plan, which has "
            + ", ".join(map(repr, self.tensors))
        )

    def _scalar(self, n: int, value: Any) -> bytes:
        tensor = self._signature.tensors[n]
        if tensor._storage is not Storage.SCALAR:
            raise ValueError(f"{tensor} was given memory twice")
        return _bytes_of(tensor, scalar_value(tensor.name, value, tensor.dtype))

    def _check(self, n: int, memory: Any, traits: Any) -> None:
        given = READERS[type(memory)].describe(traits)
        if n < 0:
            check_room("the workspace", given, self._workspace_bytes, written=True)
        else:
            check_fit(self._signature.tensors[n], given)
        self._checked[n] = traits

    def _pack(
        self, arguments: list[Any], buffers: Mapping[Any, Any], workspace: Any
    ) -> VariantPack:
        """Check new addresses, which a kernel could fault on, and make their variant pack."""
        signature, device = self._signature, self._handle._context.index
        if None in arguments:
            raise ValueError(f"{signature.tensors[arguments.index(None)]} was given no memory")
        for key, memory in buffers.items():
            n = self._positions[key if key in self._positions else key.name]
            if not self._defaults[n] and READERS[type(memory)].device(memory) != device:
                self._refuse_place(signature.tensors[n], memory)
        if workspace is not None and READERS[type(workspace)].device(workspace) != device:
            self._refuse_place("the workspace", workspace)
        # The cache's key keeps the bytes of a scalar alive as long as the pack.
        addresses = [_address_of(each) if type(each) is bytes else each for each in arguments]
        if any(map(operator.mod, addresses, self._alignments)):
            self._check_alignment(addresses)
        ends = sorted(map(operator.add, addresses, self._sizes))
        if any(map(operator.gt, ends, sorted(addresses)[1:])):
            self._check_overlaps(addresses)
        return VariantPack(len(signature.places), signature.pointers(addresses))

    def _refuse_place(self, what: object, memory: Any) -> None:
        """Raise, unless a capture may have allocated it: the driver cannot place that memory."""
        is_unknown = type(memory) is int and READERS[int].device(memory) is None
        if not (is_unknown and is_capturing(self._handle._workspaces.stream())):
            raise misplaced(what, memory, self._handle._context.index)

    def _check_alignment(self, addresses: list[int]) -> None:
        for tensor, ptr in zip([*self._signature.tensors, None], addresses, strict=True):
            alignment = tensor._spec.alignment if tensor else BLOCK_ALIGNMENT
            if ptr % alignment and not (tensor and tensor._storage is Storage.SCALAR):
                raise ValueError(
                    f"{tensor or 'the workspace'} is at {ptr:#x}, which is no multiple of "
                    f"{alignment}" + "; declare it with a smaller alignment" * bool(tensor)
                )

    def _check_overlaps(self, addresses: list[int]) -> None:
        """Raise if a launch would write to memory that another of its arguments has."""
        tensors, sizes = [*self._signature.tensors, None], self._sizes
        for (n, written), (m, other) in itertools.permutations(enumerate(tensors), 2):
            if written and written._storage is not Storage.OUTPUT:
                continue
            distance = addresses[m] - addresses[n]
            if not (sizes[n] and sizes[m] and -sizes[m] < distance < sizes[n]):
                continue
            if (
                written
                and other
                and distance
                and not (written._spec.is_dense or other._spec.is_dense)
            ):
                continue  # each may lie in the other's gaps
            in_place = not distance and m in self._signature.overwritable and _alike(written, other)
            if not in_place:
                names = [each or "the workspace" for each in (written, other)]
                raise ValueError("{} cannot be written over {}".format(*names))


def _alike(a: GraphTensor | None, b: GraphTensor | None) -> bool:
    return bool(
        a and b and a.shape == b.shape and a.dtype == b.dtype and a._spec.has_strides(b.strides)
    )


def _address_of(value: Any) -> int:
    return ctypes.cast(value, ctypes.c_void_p).value or 0


def _bytes_of(scalar: GraphTensor, value: float) -> bytes:
    return np.array(value, scalar.dtype).tobytes()
