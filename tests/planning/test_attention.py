"""Which engine an attention gets, and what cuDNN is given. No GPU is needed."""

import ctypes
import gc
import itertools

import numpy as np
import pytest

import dnnbind as db
from dnnbind._backends.cuda.ops import lowerings
from dnnbind._backends.cuda.ops.attention.fused import StagedAttention
from dnnbind._backends.cuda.planning.select import select
from dnnbind._core.options import Policy
from dnnbind._dispatch.plan import plan_cache
from dnnbind.bindings.cudnn import _executor
from dnnbind.bindings.cudnn._engines import Engine
from dnnbind.bindings.cudnn._graph import attention as nodes
from tests.helpers.cards import A100, H100, T4
from tests.helpers.mock_gpu import is_mock, run_tests
from tests.helpers.support import described, executable, kernels_of, needs_cudnn, problem_of

pytestmark = needs_cudnn
on_the_mock = pytest.mark.skipif(not is_mock(), reason="test_with_the_mock_gpu runs it")


def forward(shape=(2, 4, 256, 64), dtype="float16", **keywords):
    return problem_of(db.attention, *[db.TensorSpec(shape, dtype)] * 3, **keywords)


def backward(shape=(2, 4, 256, 64), dtype="float16", **keywords):
    arrays = *[db.TensorSpec(shape, dtype)] * 5, db.TensorSpec((*shape[:3], 1), "float32")
    return problem_of(db.attention_backward, *arrays, **keywords)


@pytest.mark.parametrize(
    ("card", "problem", "reason"),
    [
        (H100, forward(dtype="float32"), "float16 and bfloat16"),
        (H100, forward((2, 4, 256, 36)), "multiples of 8"),
        (H100, forward(scale=-1), "positive"),
        (H100, forward((2**16, 1, 8, 8)), "65,535"),
        (H100, forward((64, 64, 4096, 64)), "2 GiB"),
        (H100, backward((32, 64, 4096, 64)), "2 GiB"),
        (H100, backward((1, 1, 256, 264)), "up to 256"),
        (A100, backward((1, 1, 256, 136)), "up to 128"),
        (T4, forward(), "Ampere"),
    ],
)
def test_our_kernels_take_what_cudnn_must_not(card, problem, reason):
    chosen = executable(card, problem)
    assert chosen.engine.startswith("direct")
    assert any(line.startswith("refused: cudnn") and reason in line for line in chosen.explain())
    with pytest.raises(db.NotSupportedError, match=reason):
        executable(card, problem, Policy(engine="cudnn"))


def test_our_kernels_stand_in_for_an_old_or_missing_cudnn(monkeypatch):
    def missing():
        raise db.LibraryNotFoundError("no cuDNN")

    gpu = described(H100)._replace(cudnn=missing)
    assert "not found" in "".join(select(gpu, forward(), Policy(), lowerings.candidates).explain())
    monkeypatch.setattr(nodes, "version", lambda: 90800)
    assert "9.10.2" in "".join(executable(H100, forward()).explain())


def test_lengths_share_kernels_and_tiny_problems_take_ours():
    assert len(kernels_of(forward((1, 2, n, 16)) for n in range(1, 128, 9))) == 1
    assert len(kernels_of(backward((9, 8, n, 64), "float32") for n in range(99, 999, 77))) == 2


@pytest.mark.parametrize(
    ("shape", "dtype", "staged", "steps"),
    [
        ((2, 1, 256, 256), "float16", (2, 1, 256, 256), []),
        ((256,), "bool", (1, 1, 1, 256), ["convert mask"]),
        ((4, 1, 1), "float16", (1, 4, 1, 256), ["repack mask"]),
        ((256, 256), "float32", (1, 1, 256, 256), ["clamp mask"]),
    ],
)
def test_a_staged_mask_stays_broadcast(shape, dtype, staged, steps):
    mask = np.zeros(shape, dtype)
    for given in (mask, np.broadcast_to(mask, (2, 4, 256, 256))):
        attention = StagedAttention(forward(mask=given))
        assert attention.tensors["mask"].spec.shape == staged
        assert [step.label for step in attention.before] == steps


def test_with_the_mock_gpu(tmp_path):
    """cuDNN offers its attention only if it can load a driver."""
    if db.cuda_available():
        pytest.skip("needs the mock driver")
    assert "4 passed" in run_tests(tmp_path, __file__, "-k", "mocked")


@pytest.fixture
def packs(monkeypatch):
    """The addresses of each new variant pack."""
    made, real = [], _executor.VariantPack

    def note(count, pointers):
        made.append(list(pointers))
        return real(count, pointers)

    monkeypatch.setattr(_executor, "VariantPack", note)
    return made


def projection():
    qkv = db.empty((2, 197, 3, 4, 64), dtype="float16")
    return [qkv[:, :, i].permute(0, 2, 1, 3) for i in range(3)]


def host_floats(addresses):
    """The mock's own addresses are above any of the host's."""
    return sorted(ctypes.c_float.from_address(each).value for each in addresses if each < 1 << 60)


@on_the_mock
def test_mocked_views_reach_cudnn_as_they_lie_and_the_plan_is_saved(packs, monkeypatch):
    q, k, v = projection()
    for _ in range(2):
        plan = db.plan(db.attention, q, k, v, scale=0.25, causal=True)
        y = plan(q, k, v)
        assert f"route: {plan.engine}" in plan.explain().splitlines()
        assert isinstance(plan._bound.executable.run.__self__, _executor.PlanLauncher)
        *tensors, _ = packs.pop()
        assert [each for each in tensors if each >> 60] == [q.ptr, v.ptr, y.ptr, k.ptr]
        assert host_floats(tensors) == [-np.inf, 0.25]
        del plan
        plan_cache().clear()
        gc.collect()
        monkeypatch.setattr(Engine, "build", None)


@on_the_mock
def test_mocked_sums_of_a_gradient_lie_in_the_workspace(packs):
    q, k, v = projection()
    arrays = q.clone(), q, k, v, q.clone(), db.empty((2, 4, 197, 1))
    plan = db.plan(db.attention_backward, *arrays)
    workspace = db.empty(plan.workspace_bytes, dtype="uint8")
    gradients = plan(*arrays, workspace=workspace)
    *tensors, engines = packs.pop()
    assert {each.ptr for each in (*arrays, *gradients)} < set(tensors)
    starts = sorted(each for each in tensors if 0 <= each - workspace.ptr < workspace.size)
    sizes = [end - start for start, end in itertools.pairwise([*starts, engines])]
    assert (starts[0], sizes) == (workspace.ptr, [6400, 4 * q.size])
    assert engines <= workspace.ptr + workspace.size
    assert host_floats(tensors) == [0.125, 1]


@on_the_mock
def test_mocked_staging_surrounds_the_launch():
    x, mask = db.empty((2, 4, 256, 64), dtype="bfloat16"), db.empty(256, dtype="bfloat16")
    arrays, out = (x, x[..., ::-1], x, x, x, db.empty((2, 4, 256, 1))), x.clone()[:, :, ::-1]
    plan = db.plan(db.attention_backward, *arrays, mask=mask, out=(out, x.clone(), x.clone()))
    steps = "clamp mask", "find saturated rows", "scale dy", "repack q", plan.engine, "repack dq"
    assert ", then ".join(steps) in plan.explain()
    plan(*arrays, mask=mask, out=(out, x.clone(), x.clone()))


@on_the_mock
def test_mocked_options_refuse_cudnns_gradient():
    arrays = *[db.TensorSpec((2, 4, 256, 64), "float16")] * 5, db.TensorSpec((2, 4, 256, 1), "f4")
    for name, value in (
        ("deterministic", True),
        ("workspace_limit", 99_999),
        ("workspace_limit", 0),
    ):
        with db.options(**{name: value}):
            plan = db.plan(db.attention_backward, *arrays)
        assert plan.engine.startswith("direct")
        assert name in plan.explain()
