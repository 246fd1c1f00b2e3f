"""Every engine that the planner would accept gives the right answer, not only its first choice."""

import pytest
from problems import KINDS, random_call
from support import awkward_view

import dnnbind as db
from dnnbind._backends.cuda.routes import Planner
from dnnbind._ops.dispatch import plan_cache

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(1000, 1060))
def test_every_acceptable_engine_agrees(seed, kind, monkeypatch):
    call = random_call(kind, seed)
    tried, offered = [], Planner.candidates

    def untried(*args):
        return (each for each in offered(*args) if str(each) not in tried)

    monkeypatch.setattr(Planner, "candidates", untried)
    first, values = next(iter(call.arrays.items()))
    with db.options(device="cuda"):
        view = awkward_view(call.rng, values, ("NCHW", "NHWC", "cropped")[seed % 3])
        out = db.empty(call.start.shape, dtype=view.dtype, layout=view.layout)
    arrays = call.arrays | {first: view, "out": out}
    while True:
        plan_cache().cache_clear()
        try:
            plan = db.plan(call.operation, **arrays, **call.keywords)
        except db.NotSupportedError:
            break
        tried.append(plan.engine)
        out.fill(call.start)
        call.check(plan(**arrays), note=plan.engine)
        if not plan.engine.startswith("cudnn"):  # it multiplies only padding
            break
        del plan  # or its route would be shared
    assert tried
