"""Cases: a call, with its operands' layouts and its options. A seed and a number fix each one."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import dnnbind as db
from dnnbind._core.dtypes import FLOATS
from dnnbind._verify.calls import Call, Rng, map_arrays, pick
from dnnbind._verify.convolutions import LAYERS, SMALL, random_pass
from dnnbind._verify.filters import random_filter
from dnnbind._verify.layers import LAYER_FAMILIES
from dnnbind._verify.operations import FAMILIES
from dnnbind._verify.reference import Evaluator, expected, on_the_cpu, relative_error, tolerance
from dnnbind._verify.views import VIEW_KINDS, awkward_view

_PASSES = {"fprop": "forward", "dgrad": "data", "wgrad": "filter", "transposed": "transpose"}
#: The kinds of case take turns in this order. Convolutions differ most between GPUs.
CONVOLUTIONS = (*_PASSES, *_PASSES, "filter2d", *_PASSES, "fprop")
ROUND = (*CONVOLUTIONS, *FAMILIES, *LAYER_FAMILIES)

# A kind's cases cycle through these, and through the four dtypes. The lengths are coprime, so
# every combination comes up.
_RANKS = (2, 1, 3, 2, 2)
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"engine": "cudnn"},
    {"engine": "direct"},
    {},
    {"engine": "cudnn"},
    {"deterministic": True},
    {"engine": "direct"},
    {},
    {"tf32": True},
    {"workspace_limit": 0},
)
_TUNED_SHARE, _SMALL_SHARE, _STRIDED_SHARE = 0.02, 0.4, 0.3
_MANNERS = ("call", "call", "out", "out", "plan", "capture", "compile", "repeat")


class Case(NamedTuple):
    """One problem, and how it is run."""

    number: int
    kind: str
    dtype: str
    call: Call
    settings: dict[str, Any]
    #: A plain call; one with `out`; a `Plan`; a graph; compiled; or a second, cached call.
    manner: str
    #: The one layout of all operands, or ``"strided"`` for an awkward view of each.
    layout: str
    #: Draws those views, so a case can be run only once.
    rng: Rng

    def describe(self, tensors: dict[str, Any] | None = None) -> str:
        """Return the case as one line, with the operands' strides once they are `tensors`."""
        operands = map_arrays(_describe_array, tensors or self.call.arrays) | {
            name: repr(value) for name, value in self.call.keywords.items()
        }
        arguments = ", ".join(f"{name}={text}" for name, text in operands.items())
        how = f"layout {self.layout}; options {self.settings}; manner {self.manner}"
        return f"{self.call.operation.__name__}({arguments}); {how}"


class Outcome(NamedTuple):
    """How a case went."""

    number: int
    kind: str
    dtype: str
    description: str
    engine: str = "none"
    #: The largest relative error, and the most that is allowed.
    error: float = math.inf
    bound: float = 1.0
    #: Why there is no result, if there is none.
    fault: str = ""
    #: The plan's explanation, and any traceback.
    details: str = ""

    @property
    def share(self) -> float:
        """The error, as a share of its bound."""
        return self.error / self.bound

    @property
    def failed(self) -> bool:
        return self.share > 1

    @property
    def engine_kind(self) -> str:
        """The engine, without its number or its tile's size."""
        words = re.sub(r" engine \d+|,? (in )?tiles of \S+( for \S+ taps)?", "", self.engine)
        return words + (", in pieces" if "\nsplit:" in self.details else "")

    def __str__(self) -> str:
        verdict = self.fault or f"error {self.error:.2g}, bound {self.bound:.2g}"
        return f"case {self.number}: {verdict}; engine {self.engine}; {self.description}"


def draw(seed: int, number: int, kinds: Sequence[str] = ROUND) -> Case:
    """Return a case. Its kind, dtype, rank and options take turns, and the rest is random."""
    rounds, slot = divmod(number, len(kinds))
    rng, kind = np.random.default_rng([seed, number]), kinds[slot]
    turn = seed + kinds.index(kind) + rounds * kinds.count(kind) + kinds[:slot].count(kind)
    dtype, settings = FLOATS[turn % len(FLOATS)], _SETTINGS[turn % len(_SETTINGS)]
    if kind in _PASSES:
        sizes = SMALL if rng.random() < _SMALL_SHARE else pick(rng, *LAYERS)
        call = random_pass(rng, _PASSES[kind], sizes, dtype, _RANKS[turn % len(_RANKS)])
        settings = {"autotune": True} if rng.random() < _TUNED_SHARE else settings
    elif kind == "filter2d":
        call, dtype = random_filter(rng), "float32"
    else:
        call = (FAMILIES | LAYER_FAMILIES)[kind](rng, dtype)
    layout = "strided" if rng.random() < _STRIDED_SHARE else pick(rng, "NCHW", "NHWC")
    if kind in LAYER_FAMILIES:
        manner = pick(rng, "call", "plan", "capture", "compile")
        return Case(number, kind, dtype, call, settings, manner, layout, rng)
    if call.start is None:
        return Case(number, kind, dtype, call, {}, "call", layout, rng)
    return Case(number, kind, dtype, call, settings, pick(rng, *_MANNERS), layout, rng)


def run_case(case: Case, device: str | None, evaluate: Evaluator = on_the_cpu) -> Outcome:
    """Run a case, and compare it with float64. An exception is an outcome too."""
    call, outcome = case.call, Outcome(case.number, case.kind, case.dtype, case.describe())
    try:
        wanted = expected(call, evaluate)
        with db.options(device=device, **case.settings), contextlib.ExitStack() as stack:
            tensors = _place(case)
            outcome = outcome._replace(description=case.describe(tensors))
            try:
                plan = db.plan(call.operation, **tensors, **call.keywords)
            except db.NotSupportedError:  # a forced engine need not take every problem
                stack.enter_context(db.options(engine="auto"))
                plan = db.plan(call.operation, **tensors, **call.keywords)
            outcome = outcome._replace(engine=plan.engine, details=plan.explain())
            error = relative_error(_compute(case, plan, tensors), wanted, case.dtype)
    except Exception as failure:
        fault = " ".join(f"{type(failure).__name__}: {failure}".split())
        return outcome._replace(fault=fault, details=f"{outcome.details}\n{traceback.format_exc()}")
    return outcome._replace(error=error, bound=tolerance(call, case.dtype, "tf32" in case.settings))


def _place(case: Case) -> dict[str, Any]:
    """Return the operands on the default device, with `out` if the case needs one."""
    call, kinds = case.call, VIEW_KINDS if case.layout == "strided" else (case.layout,)
    needs_out = case.manner != "call" or call.keywords.get("beta")
    out = {"out": call.start} if needs_out and call.start is not None else {}
    return map_arrays(
        lambda array: awkward_view(case.rng, array, pick(case.rng, *kinds)), call.arrays | out
    )


def _compute(case: Case, plan: db.Plan, tensors: dict[str, Any]) -> Any:
    run = functools.partial(case.call.operation, **tensors, **case.call.keywords)
    if case.manner == "plan":
        return plan(**tensors, workspace=db.empty(plan.workspace_bytes, dtype="uint8"))
    if case.manner == "capture":
        return db.capture(run)()
    if case.manner == "compile":
        function = db.compile(lambda given: case.call.operation(**given, **case.call.keywords))
        return function(tensors)
    if case.manner == "repeat":
        run().fill(case.call.start)
    return run()


def _describe_array(array: Any) -> str:
    strides = f" strides {array.strides}" if isinstance(array, db.Tensor) else ""
    return f"<{array.dtype} {array.shape}{strides}>"
