"""The process's plans."""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable
from typing import Any

from dnnbind._core.bounded_cache import BoundedCache
from dnnbind._core.options import Policy
from dnnbind._dispatch.operands import Signature
from dnnbind._dispatch.schema import Operation

#: Everything that a plan depends on: the schema, its arguments, the options and the arrays.
Key = tuple[Operation, tuple[Hashable, ...], Policy, Signature]

# A ResNet-50 has about 25 plans for each input size, and cuDNN holds about 100 KiB for most.
_MAX_PLANS, _MAX_BYTES = 1 << 14, 1 << 30


@functools.cache
def plan_cache() -> BoundedCache[Any]:
    """Return the one cache of plans, by `Key`."""
    size = os.environ.get("DNNBIND_PLAN_CACHE_SIZE") or str(_MAX_PLANS)
    if not size.isdecimal():
        raise ValueError(f"DNNBIND_PLAN_CACHE_SIZE must be a number of plans, not {size!r}")
    max_bytes = _MAX_BYTES * max(int(size), _MAX_PLANS) // _MAX_PLANS
    return BoundedCache(int(size), max_bytes, lambda plan: plan._executable.host_bytes)
