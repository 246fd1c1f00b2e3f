"""Turning an operation's operands into views."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnbind._backends import HOST
from dnnbind._core.arguments import Shape, integers
from dnnbind._core.buffer import Buffer
from dnnbind._core.device import CPU, Device, naming_devices
from dnnbind._core.dtypes import BOOL, FLOAT32, DType, accumulator_dtype, as_dtype, is_float8
from dnnbind._core.layout import Layout, is_channels_last
from dnnbind._core.spec import Spec, packed_spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._dispatch.cache import Key
from dnnbind._dispatch.schema import (
    BIAS,
    EXACT,
    INDEX,
    LIKE_NUMPY,
    MASK,
    NUMBER,
    OWN,
    SCORE,
    STATISTIC,
    DTypeRule,
)
from dnnbind._runtime.devices import default_device
from dnnbind._tensor.foreign import Imported
from dnnbind._tensor.frameworks import is_instance
from dnnbind._tensor.literals import exact_array, index_array, is_literal, literal_dtype
from dnnbind._tensor.pytorch import numpy_dtype
from dnnbind._tensor.tensor import Tensor, as_operand, as_output

#: A call's key; the views of its inputs; those of `out`; the current stream of the first framework
#: whose arrays it has; and the outputs that are written through a copy.
Gathered = tuple[Key, list[View], Sequence[View], DeviceStream | None, Sequence[Imported]]


@dataclass(frozen=True)
class TensorSpec:
    """Stands for a packed, aligned array in `plan`. It is row-major unless it has a `layout`."""

    shape: Shape
    dtype: Any
    layout: Layout | str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", integers("shape", self.shape, 0))
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        is_channels_last(self.layout, len(self.shape))
        object.__setattr__(self, "layout", self.layout and Layout(self.layout))

    def _stand_in(self, device: Device) -> Imported:
        spec = packed_spec(self.shape, self.dtype, device, self.layout == Layout.NHWC)
        return Imported(View(Buffer(HOST.default_stream), 0, spec))


def dtype_of(array: Any) -> DType:
    """Return the dtype of an array or a `TensorSpec`, without importing it if that is possible."""
    if type(array) is Tensor:
        return array._open().spec.dtype
    named = getattr(array, "dtype", None)
    if isinstance(named, np.dtype):
        return as_dtype(named)
    if is_instance(array, "torch", "Tensor"):
        return numpy_dtype(named)
    return as_operand(array).view.spec.dtype


def gather(
    head: Sequence[Any],
    arrays: Sequence[Any],
    out: Any = None,
    home: Device | None = None,
    planning: bool = False,
) -> Gathered:
    """View arrays of any kind, and lists. `head` is the key's schema, arguments and policy.

    Host arrays alone run on `home`, or on the default device.
    """
    rules = head[0].rules(len(arrays))
    given = {name: array for name, array in zip(rules, arrays, strict=True) if array is not None}
    targets = () if out is None else out if isinstance(out, tuple) else (out,)
    outs = {f"out[{i}]" if i else "out": array for i, array in enumerate(targets)}
    outs = {name: array for name, array in outs.items() if array is not None}
    imported: dict[str, Imported] = {}
    literals, stand_ins = {}, {}
    for name, array in (given | outs).items():
        if isinstance(array, TensorSpec):
            if not planning:
                raise TypeError(f"{name} is a TensorSpec, which has no data; only plan takes one")
            stand_ins[name] = array
        elif name in outs:
            imported[name] = as_output(array)
        elif not is_literal(array):
            imported[name] = as_operand(array)
        elif rules[name] is INDEX:
            imported[name] = as_operand(index_array(array))
        elif rules[name] in (MASK, LIKE_NUMPY):
            imported[name] = as_operand(array if rules[name] is MASK else np.asarray(array))
        else:
            literals[name] = array

    placed = (each.view.spec.device for each in imported.values())
    device = next(filter(None, placed), None) or home or default_device()
    current = next(filter(None, (each.current_stream for each in imported.values())), None)
    imported |= {name: spec._stand_in(device) for name, spec in stand_ins.items()}
    if literals:
        imported |= _import_literals(literals, imported, rules, head[0].moves_only)

    specs = tuple([imported[name].view.spec if name in given else None for name in rules])
    follows = not any(spec and spec.device for spec in specs)
    out_specs = tuple([imported[name].view.spec for name in outs])
    key = *head, out_specs, device if follows else None, *specs
    inputs, outputs = ([imported[name].view for name in names] for names in (given, outs))
    return key, inputs, outputs, current, [imported[n] for n in outs if imported[n].raw]


def _import_literals(
    literals: Mapping[str, Any],
    arrays: Mapping[str, Imported],
    rules: Mapping[str, DTypeRule],
    takes_float8: bool,
) -> dict[str, Imported]:
    """Give lists the data's dtype: the narrowest, as a bias or a second result may be wider."""
    dtypes = {n: a.view.spec.dtype for n, a in arrays.items() if rules.get(n) not in (INDEX, MASK)}
    # A bool `out` comes last, as it may be a comparison's.
    ranks = {
        n: (rules[n] in (BIAS, STATISTIC, SCORE) if n in rules else dtype == BOOL, dtype.itemsize)
        for n, dtype in dtypes.items()
    }
    data = min(ranks, key=ranks.__getitem__, default=None)
    dtype = dtypes[data] if data else literal_dtype(*literals.values())
    if data and rules.get(data) is SCORE:  # half scores must not round a list of coordinates
        dtype = accumulator_dtype(dtype)
    if is_float8(dtype) and not takes_float8:  # the error must name the array, not a list
        dtype = FLOAT32
    own = accumulator_dtype(dtypes.get(next(iter(rules)), FLOAT32))
    return {
        name: _import_literal(name, literal, rules[name], own if rules[name] is OWN else dtype)
        for name, literal in literals.items()
    }


def _import_literal(name: str, literal: Any, rule: DTypeRule, dtype: DType) -> Imported:
    if rule in (NUMBER, EXACT) and dtype.kind in "biu":
        return as_operand(exact_array(name, literal, dtype))
    return as_operand(literal, accumulator_dtype(dtype) if rule is STATISTIC else dtype)


def common_device(specs: Mapping[str, Spec]) -> Device | None:
    """Return the device that operands fix, if any do, or raise if they disagree."""
    places = {name: spec.device for name, spec in specs.items() if spec.device}
    if len(set(places.values())) > 1:
        listed = ", ".join(f"{name} is on {device}" for name, device in places.items())
        error = ValueError(f"operands must be on one device, but {listed}; move them with .to()")
        raise naming_devices(error, *places.values())
    return next(iter(places.values()), None)


def place(specs: Mapping[str, Spec], home: Device | None) -> tuple[Device, Mapping[str, Spec]]:
    """Return where the work runs, and the specs there. A GPU gets packed copies of host arrays."""
    first = next((spec.device for spec in specs.values()), None)
    if first and all(spec.device is first for spec in specs.values()):  # nothing moves
        return first, specs
    device = common_device(specs) or home or CPU
    return device, {
        name: spec.on(device) if spec.device or device.index is None else spec.packed(device)
        for name, spec in specs.items()
    }


def bind_arrays(
    names: Sequence[str], variadic: bool, arrays: tuple[Any, ...], named: Mapping[str, Any]
) -> tuple[Any, ...]:
    """Return the arrays of a plan's call in the order of `names`."""
    if variadic and len(arrays) == 1 and isinstance(arrays[0], list | tuple):
        arrays = tuple(arrays[0])
    given = {name: array for name, array in named.items() if array is not None}
    rest = names[len(arrays) :]
    if len(arrays) > len(names) or given.keys() != set(rest):
        raise ValueError(
            f"this plan takes {', '.join(names)}, but got {len(arrays)} arrays"
            + "".join(f" and {name}" for name in given)
        )
    return (*arrays, *map(given.get, rest))


def planned_inputs(
    planned: Mapping[str, Spec], given: Sequence[Spec | None], device: Device
) -> list[Spec]:
    """Check a plan's inputs, and return the planned specs with the given alignments and devices."""
    specs = []
    for (name, wanted), spec in zip(planned.items(), given, strict=True):
        if spec is None:
            raise TypeError(f"{name} must be an array, a nested list or a number, not None")
        alike = spec.shape == wanted.shape and spec.dtype == wanted.dtype
        if not (alike and spec.has_strides(wanted.strides)):
            raise ValueError(f"{name} is {spec}, but was planned as {wanted}; plan again")
        if spec.device not in (None, device):
            raise ValueError(f"{name} is on {spec.device}, but the plan is for {device}")
        same = (spec.device, spec.alignment) == (wanted.device, wanted.alignment)
        specs.append(wanted if same else spec)
    return specs
