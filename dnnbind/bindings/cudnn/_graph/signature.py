"""What a plan needs to know of its graph: the tensors, and where cuDNN finds each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from dnnbind._core.dtypes import as_dtype
from dnnbind._core.spec import aligned, make_spec
from dnnbind.bindings.cudnn._graph.base import POINTWISE, Graph
from dnnbind.bindings.cudnn._graph.tensors import GraphTensor, Storage


class Signature(NamedTuple):
    """The arguments of a launch are those of `tensors`, then the workspace."""

    #: The inputs, the outputs and the scalars.
    tensors: list[GraphTensor]
    #: For each uid, the argument that it lies in, and its offset there.
    places: list[tuple[int, int]]
    #: The bytes that the graph's own tensors take, ahead of the engine's workspace.
    workspace_bytes: int
    #: The inputs whose place an output may take.
    overwritable: list[int]

    @classmethod
    def of(cls, graph: Graph) -> Signature:
        """Return the signature of a finalized graph."""
        scalars = [each for each in graph._tensors.values() if each._storage is Storage.SCALAR]
        tensors = [*graph._declared, *scalars]
        places, nbytes = [], 0
        for tensor in graph._real:
            if tensor._storage is Storage.WORKSPACE:
                places.append((len(tensors), nbytes))
                nbytes += aligned(tensor.nbytes)
            else:
                places.append((tensors.index(tensor._base or tensor), 0))
        return cls(tensors, places, nbytes, [*map(tensors.index, _read_in_step(graph))])

    def pointers(self, arguments: Sequence[int]) -> list[int]:
        """Return a variant pack's addresses: one for each uid, then the engine's workspace."""
        pointers = [arguments[n] + offset for n, offset in self.places]
        return [*pointers, arguments[-1] + self.workspace_bytes]

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"tensors": [fields_of(each) for each in self.tensors]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Signature:
        return cls(**fields)._replace(tensors=[_tensor(*each) for each in fields["tensors"]])


def _read_in_step(graph: Graph) -> list[GraphTensor]:
    """Return the inputs of which an element is needed only for that same element of each result."""
    spread: set[GraphTensor] = set()
    for node in reversed(graph._nodes):
        is_in_step = node.kind == POINTWISE and node.result not in spread
        for each in node.inputs.values():
            if each._base or not is_in_step or each.shape != node.result.shape:
                spread.add(each._base or each)
    return [t for t in graph._declared if t._storage is Storage.INPUT and t not in spread]


def fields_of(tensor: GraphTensor) -> tuple[Any, ...]:
    """Return what identifies a tensor in a saved plan."""
    spec = tensor._spec
    layout = spec.shape, spec.strides, spec.dtype.name, spec.alignment
    return tensor.name, tensor._storage.value, tensor._value, *layout


def _tensor(name: str, storage: str, value: float, *layout: Any) -> GraphTensor:
    shape, strides, dtype, alignment = layout
    spec = make_spec(tuple(shape), tuple(strides), as_dtype(dtype), None, alignment)
    tensor = GraphTensor(name, spec, Storage(storage))
    tensor._value = value
    return tensor
