"""Trees of elementwise nodes as one kernel. Each value on the way is still rounded."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.passes.matching import Inlined, expression_of, inputs_at
from dnnbind._compiler.values import Ref, Role, Value
from dnnbind._core.dtypes import is_float8
from dnnbind._core.elementwise.expression import Expression, Input, as_stored, evaluation_order

# What one kernel may take, which bounds its registers and the time to compile it.
_MAX_INPUTS, _MAX_TERMS = 12, 96
# Below this many elements a launch costs more than uncoalesced loads or repeated arithmetic do.
_SMALL = 1 << 17
# So many terms may be computed again by each reader, or for each element that a broadcast makes.
_CHEAP_TERMS = 24


def fuse_elementwise(graph: Graph) -> None:
    """Let each elementwise node compute its elementwise inputs itself."""
    # A value with several readers has only one left once those have been fused.
    for node in graph.nodes():
        consumer: Node | None = node
        while consumer and expression_of(consumer):
            attempts = (_fuse(graph, value, consumer) for value in consumer.reads)
            consumer = next(filter(None, attempts), None)


def _fuse(graph: Graph, value: Value, consumer: Node) -> Node | None:
    """Return the node that has taken the consumer's place, if it now computes `value`."""
    producer = graph.producer(value)
    if not (producer and expression_of(producer)) or is_float8(producer.output.spec.dtype):
        return None
    is_folded = value.role is Role.CONSTANT and consumer.output.value.role is not Role.CONSTANT
    if is_folded and producer.inputs:
        return None
    fused = _objection(graph, producer, consumer) or _merged(producer, consumer)
    if isinstance(fused, str):
        if value.role is not Role.CONSTANT:
            graph.refuse(producer, consumer, fused)
        return None
    graph.replace(consumer, fused)
    return fused


def _objection(graph: Graph, producer: Node, consumer: Node) -> str | None:
    result, expression = producer.output, expression_of(producer)
    assert expression
    reads = [ref for ref in consumer.inputs if ref.value is result.value]
    if any(ref.spec.dtype != result.spec.dtype for ref in reads):
        return "the result is read as another dtype"
    if not graph.can_delay(producer, consumer):
        return "an input is overwritten in between"
    if not producer.inputs:
        return None
    readers, is_small = graph.readers(result.value), consumer.output.spec.size < _SMALL
    is_cheap = len(evaluation_order(expression)) <= _CHEAP_TERMS
    streams = sum(not ref.is_broadcast for ref in producer.inputs)
    saves_traffic = is_small or streams * len(readers) <= streams + 1 + len(readers)
    if len(readers) > 1 and not (is_cheap and saves_traffic and all(map(expression_of, readers))):
        return "other operations read the result between them"
    if consumer.output.spec.size * len(reads) > result.spec.size and not (is_small and is_cheap):
        return "each element of the first would be computed many times"
    is_transposed = any(_transposes(node) for node in (producer, consumer))
    # The transposing kernel converts too.
    only_moves = all(isinstance(expression_of(node), Input) for node in (producer, consumer))
    stays_a_copy = only_moves and (producer.is_copy or consumer.is_copy)
    if is_transposed and not is_small and not stays_a_copy:
        is_repack = consumer.is_copy and consumer.output.value.role is Role.CONSTANT
        return None if is_repack else "a transpose is faster through shared memory, on its own"
    return None


def _transposes(node: Node) -> bool:
    return len(node.inputs) == 1 and node.inputs[0].innermost != node.output.innermost


def _merged(producer: Node, consumer: Node) -> Node | str:
    result, output, inlined = producer.output, consumer.output, Inlined()
    sources = {
        ref: inputs_at(producer, ref) for ref in consumer.inputs if ref.value is result.value
    }
    if None in sources.values():
        return "no strides give the view between them from the inputs of the first"

    def read(ref: Ref) -> Expression:
        if (inputs := sources.get(ref)) is None:
            return inlined.input(ref)
        value = inlined.of(producer, inputs)
        is_exact = producer.is_copy or consumer.is_copy  # the one store is all that rounds
        return value if is_exact else as_stored(value, result.spec.dtype)

    expression = inlined.of(consumer, consumer.inputs, read)
    if len(inlined.inputs) > _MAX_INPUTS or len(evaluation_order(expression)) > _MAX_TERMS:
        return "the kernel would grow too large"
    if any(ref.value is output.value and not ref.same_as(output) for ref in inlined.inputs):
        return "the second overwrites an input of the first"
    node = inlined.node(producer if consumer.is_copy else consumer, expression, output)
    names = producer.names if consumer.is_copy else producer.names + consumer.names
    return node.called(*names[-_MAX_TERMS:])
