"""attention on cuDNN's engines, and what else only a GPU has. A case compiles two plans."""

import numpy as np
import pytest

import dnnbind as db
from dnnbind._backends.cuda.cudnn import graphs
from dnnbind.bindings.cudnn._engines import engines
from tests.helpers.attention import (
    assert_near,
    check_attention,
    hiding_mask,
    random_operands,
    reference_attention,
)
from tests.helpers.support import (
    as_float64,
    assert_same,
    numpy_dtype,
    random_array,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_the_gpu():
    with db.options(device="cuda"):
        yield


def heads_last(values):
    """Return a tensor whose axes 1 and 2 are swapped in memory, with gaps, if it has those."""
    if values.ndim != 4 or values.dtype == bool or values.shape[3] == 1:
        return db.asarray(values)
    batch, heads, length, size = values.shape
    room = db.full((batch, length, 3, heads, size), np.nan, dtype=values.dtype)
    return room[:, :, 1].permute(0, 2, 1, 3).fill(values)


def reversed_rows(values):
    return db.asarray(values[..., ::-1].copy())[..., ::-1]


LOWEST = float(np.finfo("float32").min)
FUSED = {
    "plain": {"lengths": (197, 197), "sizes": (64, 64)},
    "packed projection": {"dtype": "bfloat16", "causal": True, "view": heads_last},
    "grouped": {"heads": (6, 2, 2), "sizes": (128, 64), "causal": True, "scale": 0.05},
    "bool mask": {"mask": ((2, 1, 150, 131), "bool"), "view": heads_last},
    "one query": {"lengths": (1, 300), "heads": (4, 1, 1), "mask": ((2, 1, 1, 300), "float16")},
    "repacked": {"mask": ((2, 150, 131), "float16"), "view": reversed_rows},
    "lowest mask": {"dtype": "bfloat16", "mask": ((2, 1, 150, 131), "float32", LOWEST)},
    "huge mask": {"dtype": "bfloat16", "mask": ((131,), "bfloat16", -1e30), "causal": True},
}


@pytest.mark.parametrize("name", FUSED)
def test_cudnn(name):
    rng, case = np.random.default_rng(0), {"lengths": (150, 131), "sizes": (40, 40)} | FUSED[name]
    sizes = {key: case.pop(key) for key in ("heads", "lengths", "sizes") if key in case}
    operands = random_operands(rng, case.pop("dtype", "float16"), **sizes)
    if "mask" in case:
        case["mask"] = hiding_mask(rng, *case["mask"])
    if view := case.get("view"):
        case["out"] = lambda shape, dtype: view(np.full(shape, np.nan, numpy_dtype(dtype)))
    for pair in (("cudnn", "cudnn"), ("cudnn", "direct"), ("direct", "cudnn")):
        check_attention(*operands, engines=pair, **case)


def test_cudnns_second_engine_with_empty_and_saturated_rows(monkeypatch):
    """Tuning may choose it."""

    def without_the_first(graph):
        ranked = list(engines(graph))
        return [each for each in ranked if each.index != ranked[0].index] or ranked

    monkeypatch.setattr(graphs, "engines", without_the_first)
    rng = np.random.default_rng(0)
    mask = hiding_mask(rng, (140, 135), "float32", LOWEST)
    mask[7] = -np.inf
    operands = random_operands(rng, "bfloat16", lengths=mask.shape, sizes=(64, 64))
    check_attention(*operands, mask=mask, engines=("cudnn", "cudnn"))


def test_a_mask_that_varies_by_query_alone():
    rng = np.random.default_rng(0)
    operands = random_operands(rng, "float16", lengths=(150, 131), sizes=(40, 40))
    check_attention(*operands, mask=hiding_mask(rng, (2, 150, 1), "float16"))


def test_one_large_head_without_stats():
    rng = np.random.default_rng(0)
    dy, q, k, v = random_operands(rng, "float16", 1, (1, 1, 1), (130, 130), (512, 512))
    assert_near(db.attention(q, k, v), reference_attention(dy, q, k, v)[0], "float16")


def test_deterministic_gradients_repeat():
    dy, *qkv = map(
        db.asarray, random_operands(np.random.default_rng(0), "float16", lengths=(200, 600))
    )
    with db.options(deterministic=True):
        results = db.attention(*qkv, return_stats=True)
        first, second = (db.attention_backward(dy, *qkv, *results) for _ in range(2))
    for pair in zip(first, second, strict=True):
        assert_same(*pair)


def test_autotune_with_a_bool_mask(caplog):
    rng = np.random.default_rng(0)
    operands = random_operands(rng, "float16", lengths=(200, 200), sizes=(64, 64))
    with db.options(autotune=True):
        check_attention(*operands, mask=hiding_mask(rng, (200, 200), "bool"))
    assert "agrees" not in caplog.text


def test_positions_past_32_bits(whole_gpu):
    with db.zeros((2**20 + 8, 1, 32, 64), dtype="float16") as q:
        last = random_array(np.random.default_rng(0), (1, *q.shape[1:]), "float16")
        q[-1:] = last
        y, stats = db.attention(q, q, q, scale=0.02, return_stats=True)
        results = y, stats, *db.attention_backward(q, q, q, q, y, stats, scale=0.02)
        for result, exact in zip(
            results, reference_attention(*[last] * 4, scale=0.02), strict=True
        ):
            assert_near(result[-1:], exact, "float16")
        assert not as_float64(results[4][-2]).any()
