"""Turning an operation's operands into views."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnbind._backends import HOST
from dnnbind._core.arguments import Shape, integers, stream_handle
from dnnbind._core.buffer import Buffer, Queue
from dnnbind._core.device import Device
from dnnbind._core.dtypes import FLOAT32, as_dtype, compute_dtype
from dnnbind._core.layout import Layout, is_channels_last
from dnnbind._core.spec import Spec, packed_spec
from dnnbind._core.view import View
from dnnbind._ops.checks import MAY_BE_WIDE, STATISTICS
from dnnbind._runtime.devices import default_device
from dnnbind._tensor.foreign import Imported
from dnnbind._tensor.literals import index_array, is_literal, literal_dtype
from dnnbind._tensor.pytorch import GLANCES
from dnnbind._tensor.tensor import Tensor, as_operand, as_output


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
        return Imported(View(Buffer(HOST.default_queue), 0, spec))


class Context(NamedTuple):
    """What a call with more than `Tensor` inputs adds to their views."""

    #: Where it runs, if no input says so.
    device: Device | None = None
    #: The current stream of the first framework whose arrays were passed.
    queue: Queue | None = None
    #: The arrays of `out` that are written through a copy.
    copies: tuple[Imported, ...] = ()


#: The inputs' views, their specs, the views of `out`, and the rest.
Gathered = tuple[list[View], tuple[Spec, ...], list[View], Context]

_on_queue = functools.cache(lambda queue: Context(queue=queue))
# These hold integers, whatever the data's dtype is.
_INDEX_OPERANDS = ("indices", "classes")
# These have each a dtype of their own, so a list adopts none.
_FILTER_OPERANDS = ("image", "kernel")


def gather(
    names: tuple[str, ...],
    arrays: Collection[Any],
    out: Any,
    stream: Any,
    home: Device | None = None,
) -> Gathered:
    """View the arrays of a call on `stream`. Host arrays alone run on `home`, or by default.

    `Tensor`s, and PyTorch's tensors on their current stream, take a short cut.
    """
    views, specs, queue = [], [], None
    for array in arrays if out is None else (*arrays, out):
        if type(array) is Tensor:
            if (view := array._view) is None:
                break
        elif (glance := GLANCES.get(type(array))) and (view := glance(array, queue)):
            queue = view.buffer.users[0]
        else:
            break
        views.append(view)
        specs.append(view.spec)
    else:
        if queue is None or stream is None or stream_handle(stream) == queue.handle:
            context = _on_queue(queue)
            if out is None:
                return views, tuple(specs), [], context
            if not (specs.pop().overlaps_itself or views[-1].buffer.readonly):
                return views, tuple(specs), [views.pop()], context
    return gather_any(dict(zip(names, arrays, strict=True)), out, home)


def common_device(specs: Mapping[str, Spec]) -> Device | None:
    """Return the device that operands fix, if any do, or raise if they disagree."""
    places = {name: spec.device for name, spec in specs.items() if spec.device}
    if len(set(places.values())) > 1:
        listed = ", ".join(f"{name} is on {device}" for name, device in places.items())
        raise ValueError(f"operands must be on one device, but {listed}; move them with .to()")
    return next(iter(places.values()), None)


def gather_any(
    operands: Mapping[str, Any], out: Any = None, home: Device | None = None, planning: bool = False
) -> Gathered:
    """Like `gather`, without its short cuts: the views keep their memory alive."""
    arrays = () if out is None else out if isinstance(out, tuple) else (out,)
    outs = {f"out[{i}]" if i else "out": array for i, array in enumerate(arrays)}
    imported: dict[str, Imported] = {}
    literals, stand_ins = {}, {}
    for name, operand in {**operands, **outs}.items():
        if isinstance(operand, TensorSpec):
            if not planning:
                raise TypeError(f"{name} is a TensorSpec, which has no data; only plan takes one")
            stand_ins[name] = operand
        elif name in outs:
            imported[name] = as_output(operand)
        elif not is_literal(operand):
            imported[name] = as_operand(operand)
        elif name in _INDEX_OPERANDS:
            imported[name] = as_operand(index_array(operand))
        elif name in _FILTER_OPERANDS:
            imported[name] = as_operand(operand, FLOAT32)
        else:
            literals[name] = operand

    placed = (each.view.spec.device for each in imported.values())
    device = next(filter(None, placed), None) or home or default_device()
    queue = next((each.queue for each in imported.values() if each.queue), None)
    imported |= {name: spec._stand_in(device) for name, spec in stand_ins.items()}
    if literals:
        # The data's dtype counts: a bias or a second result may be wider.
        dtypes = {n: v.view.spec.dtype for n, v in imported.items() if n not in _INDEX_OPERANDS}
        data = min(dtypes, key=lambda n: (n in MAY_BE_WIDE, dtypes[n].itemsize), default=None)
        dtype = dtypes[data] if data else literal_dtype(*literals.values())
        for name, values in literals.items():
            imported[name] = as_operand(
                values, compute_dtype(dtype) if name in STATISTICS else dtype
            )

    views = [imported[name].view for name in operands]
    specs = tuple([view.spec for view in views])
    follows = not any(spec.device for spec in specs)
    targets = [imported[name] for name in outs]
    copies = tuple([target for target in targets if target.raw])
    context = Context(device if follows else None, queue, copies)
    return views, specs, [target.view for target in targets], context
