"""The node that draws random numbers."""

from __future__ import annotations

from collections.abc import Sequence

from dnnbind._core.arguments import real
from dnnbind._core.dtypes import INT64
from dnnbind._core.layout import Layout, is_channels_last
from dnnbind._core.spec import packed_spec
from dnnbind.bindings._arguments import member
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._backend import Descriptor
from dnnbind.bindings.cudnn._generated import RngDistribution
from dnnbind.bindings.cudnn._graph.base import RNG, Graph, Node, checked_shape
from dnnbind.bindings.cudnn._graph.tensors import Axes, GraphTensor

# Each keyword's attribute and default.
_PARAMETERS: dict[RngDistribution, dict[str, tuple[int, float]]] = {
    RngDistribution.BERNOULLI: {
        "probability": (raw.CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, 0.5)
    },
    RngDistribution.UNIFORM: {
        "low": (raw.CUDNN_ATTR_RNG_UNIFORM_DIST_MINIMUM, 0),
        "high": (raw.CUDNN_ATTR_RNG_UNIFORM_DIST_MAXIMUM, 1),
    },
    RngDistribution.NORMAL: {
        "mean": (raw.CUDNN_ATTR_RNG_NORMAL_DIST_MEAN, 0),
        "std": (raw.CUDNN_ATTR_RNG_NORMAL_DIST_STANDARD_DEVIATION, 1),
    },
}


class RandomNodes(Graph):
    def rng(
        self,
        distribution: RngDistribution | str,
        shape: Sequence[int],
        seed: GraphTensor | int,
        offset: GraphTensor | int = 0,
        *,
        layout: Layout | str | None = None,
        **parameters: float,
    ) -> GraphTensor:
        """Return random numbers. `seed` and `offset` are ints, or int64 tensors of one element.

        cuDNN 9.19 has engines for one use of it: the `dropout` of `attention`.
        The `parameters` are `probability`, of a 1, for ``BERNOULLI``; `low` and `high` for
        ``UNIFORM``; `mean` and `std` for ``NORMAL``.
        """
        distribution, sizes = member(RngDistribution, distribution), checked_shape("rng", shape)
        known = _PARAMETERS[distribution]
        for keyword in parameters.keys() - known.keys():
            raise TypeError(f"{distribution.name} takes {' and '.join(known)}, not {keyword}")
        values = {key: real(key, parameters.get(key, usual)) for key, (_, usual) in known.items()}
        if not 0 <= values.get("probability", 0) <= 1:
            raise ValueError(f"probability must be from 0 to 1, not {values['probability']}")
        spec = packed_spec(sizes, self._float_dtype, None, is_channels_last(layout, len(sizes)))
        inputs = {
            raw.CUDNN_ATTR_OPERATION_RNG_SEED: self._counter("seed", seed),
            raw.CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC: self._counter("offset", offset),
        }

        def configure(operation: Descriptor, axes: Axes) -> None:
            own = Descriptor(raw.CUDNN_BACKEND_RNG_DESCRIPTOR)
            own.set(raw.CUDNN_ATTR_RNG_DISTRIBUTION, raw.CUDNN_TYPE_RNG_DISTRIBUTION, distribution)
            for keyword, (attribute, _) in known.items():
                own.set(attribute, raw.CUDNN_TYPE_DOUBLE, values[keyword])
            operation.link(raw.CUDNN_ATTR_OPERATION_RNG_DESC, own.finalize())

        result = self._result("rng", spec)
        result._value = values.get("probability", 0)
        outputs = {raw.CUDNN_ATTR_OPERATION_RNG_YDESC: result}
        self._nodes.append(Node(RNG, inputs, outputs, configure))
        return result

    def _counter(self, role: str, value: GraphTensor | int) -> GraphTensor:
        if not isinstance(value, GraphTensor):
            return self.scalar(value, INT64)
        self._check(**{role: value})
        if value.dtype != INT64 or value._spec.size != 1:
            raise ValueError(f"{role} is {value}, but must be one int64")
        return value
