"""The cuRAND bindings, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import stats

import dnnbind as db
from dnnbind.bindings import curand

pytestmark = pytest.mark.gpu


def draw(method, seed, n, dtype="float32", skip=0, **keywords):
    """Return `n` numbers, having checked that their neighbours were left alone."""
    stream, memory = db.Stream("cuda"), db.full(n + skip + 1, np.nan, dtype=dtype, device="cuda")
    db.synchronize("cuda")
    with curand.Generator(seed, stream) as generator:
        getattr(generator, method)(memory[skip:], n, dtype, **keywords)
        stream.synchronize()
    values = memory.numpy()
    assert np.isnan(values).tolist() == [True] * skip + [False] * n + [True]
    return values[skip:-1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distributions(dtype):
    assert stats.kstest(draw("uniform", 1, 20_000, dtype), "uniform").pvalue > 1e-4
    assert (
        stats.kstest(draw("normal", 1, 20_001, dtype, mean=3, std=2), stats.norm(3, 2).cdf).pvalue
        > 1e-4
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", ["uniform", "normal"])
def test_any_count_at_any_address(method, dtype):
    for n in range(5):
        for skip in (0, 1):
            assert len(set(draw(method, 7, n, dtype, skip))) == n


def test_the_whole_seed_counts():
    first, again, other = (draw("normal", seed, 9).tolist() for seed in (5, 5, 5 + 2**32))
    assert first == again != other


def test_bad_arguments():
    memory = db.zeros(4, device="cuda")
    with curand.Generator(0) as generator:
        for arguments, error, words in [
            ((memory, 5, "float32"), ValueError, "16 bytes, but 20"),
            ((memory, 2, "float16"), TypeError, "float16"),
            ((memory.ptr + 1, 2, "float32"), ValueError, "multiple"),
            ((np.zeros(4), 4, "float64"), ValueError, "not GPU memory"),
            ((memory, 4, "float32", 0, -1), ValueError, "std"),
        ]:
            with pytest.raises(error, match=words):
                generator.normal(*arguments)
    with pytest.raises(ValueError, match="closed"):
        generator.uniform(memory, 4, "float32")
    with pytest.raises(ValueError, match="seed"):
        curand.Generator(-1)
