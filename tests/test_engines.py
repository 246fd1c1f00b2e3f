"""Every engine that the planner would accept gives the right answer, not only its first choice."""

import numpy as np
import pytest
from problems import random_problem
from support import CONVOLUTIONS, assert_conv, awkward_view

import dnnbind as db
from dnnbind._backends.cuda.routes import Planner
from dnnbind._ops.dispatch import plan_cache

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_every_acceptable_engine_agrees(seed, monkeypatch):
    rng, x, w, keywords = random_problem(seed)
    tried, offered = [], Planner.candidates

    def untried(*args):
        return (each for each in offered(*args) if str(each) not in tried)

    monkeypatch.setattr(Planner, "candidates", untried)
    with db.options(device="cuda"):
        view = awkward_view(rng, x, ("NCHW", "NHWC", "cropped")[seed % 3])
    operands = {name: a for name, a in keywords.items() if isinstance(a, np.ndarray)}
    while True:
        plan_cache().cache_clear()
        try:
            plan = db.plan(CONVOLUTIONS[x.ndim - 2], view, w, **keywords)
        except db.NotSupportedError:
            break
        tried.append(plan.engine)
        out = plan(view, w, **operands).fill(np.nan)
        assert_conv(plan(view, w, out=out, **operands), x, w, note=plan.engine, **keywords)
        del plan  # or its route would be shared
    assert tried
