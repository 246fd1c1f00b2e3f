"""Taking the arrays out of tuples, lists and dicts, and putting others in their place."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from dnnbind._tensor.foreign import is_array
from dnnbind._tensor.tensor import Tensor, TensorBacked

#: An object without its arrays. That of an array is ``None``. Any other is a kind, a type, and what
#: that kind needs. Skeletons are equal only if a function cannot tell their objects apart.
Skeleton = tuple[Any, ...] | None

_SEQUENCE, _RECORD, _MAPPING, _BACKED, _NUMBER, _OTHER = range(6)


def flatten(obj: Any, arrays: list[Any]) -> Skeleton:
    """Append the arrays in `obj` to a list, and return the rest."""
    kind = type(obj)
    if kind is Tensor:
        arrays.append(obj)
        return None
    if kind in (tuple, list):
        return _SEQUENCE, kind, tuple([flatten(each, arrays) for each in obj])
    if kind in (dict, collections.OrderedDict):
        return _MAPPING, kind, tuple([flatten(item, arrays) for item in obj.items()])
    if isinstance(obj, tuple) and hasattr(kind, "_fields"):
        return _RECORD, kind, tuple([flatten(each, arrays) for each in obj])
    if isinstance(obj, TensorBacked):
        return _BACKED, kind, flatten(obj._tensor, arrays)
    if isinstance(obj, float | np.floating):  # the bits tell -0.0 from 0.0, and make NaN equal NaN
        return _NUMBER, kind, np.array(obj).tobytes()
    if is_array(obj):
        arrays.append(obj)
        return None
    return _OTHER, kind, obj


def unflatten(skeleton: Skeleton, tensors: Iterator[Tensor]) -> Any:
    """Rebuild an object, with the next of `tensors` for each array."""
    if skeleton is None:
        return next(tensors)
    form, kind, content = skeleton
    if form == _OTHER:
        return content
    if form == _NUMBER:
        return kind(np.frombuffer(content, kind if issubclass(kind, np.floating) else float)[0])
    if form == _BACKED:
        backed = object.__new__(kind)
        backed._tensor = next(tensors)
        return backed
    items = [unflatten(each, tensors) for each in content]
    return kind(*items) if form == _RECORD else kind(items)


def other_objects(skeleton: Skeleton) -> Iterator[Any]:
    """Yield what is neither an array nor a container that `flatten` opens."""
    if skeleton and skeleton[0] == _OTHER:
        yield skeleton[2]
    elif skeleton and skeleton[0] in (_SEQUENCE, _RECORD, _MAPPING):
        for each in skeleton[2]:
            yield from other_objects(each)


def check_hashable(skeleton: Skeleton) -> None:
    """Raise unless a program can be kept for these arguments."""
    for obj in other_objects(skeleton):
        try:
            hash(obj)
        except TypeError:
            raise TypeError(
                "a compiled function takes arrays, hashable objects, and tuples, lists and dicts "
                f"of those, not a {type(obj).__name__}; close over it instead"
            ) from None
