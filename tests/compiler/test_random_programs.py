"""A seeded sample of the random programs, and checks that their comparison notices faults."""

import pytest

import dnnbind as db
from tools.random_programs import compare
from tools.random_programs.generate import generate
from tools.random_programs.program import Array, Call, Line, Program

CHUNKS = 10


@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_compiled_programs_equal_eager_ones(device, chunk):
    count = 80 if device == "cpu" else 10  # as a GPU compiles kernels for most
    reports = [compare.check(seed, device) for seed in range(chunk * count, (chunk + 1) * count)]
    if any(reports):
        pytest.fail("\n".join(filter(None, reports)), pytrace=False)


def test_a_seed_always_gives_the_same_program():
    assert all(str(generate(seed)) == str(generate(seed)) for seed in range(20))


def slightly_wrong(fn):
    return lambda x: fn(x) * 1.0001


def losing_writes(fn):
    return lambda x: fn(x.clone())


def returning_the_argument(fn):
    return fn


def reusing_its_result(fn):
    result = db.empty((4, 16))
    return lambda x: result.fill(fn(x))


def changing_the_dtype(fn):
    return lambda x: fn(x).to(dtype="float64")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (slightly_wrong, "result differs"),
        (losing_writes, "x differs"),
        (returning_the_argument, "shares memory with x"),
        (reusing_its_result, "shares memory with call 0's result"),
        (changing_the_dtype, "float64, expected"),
    ],
)
def test_a_fault_is_noticed(monkeypatch, fault, message):
    monkeypatch.setattr(compare, "Compiled", lambda fn, **_: fault(fn))
    program = Program(
        [Array("x", "argument", (4, 16), "float32")],
        [Line("x *= 3", rounded="x"), Line("return x")],
        [Call({}, moves=False, keeps=True)] * 2,
        freeze=False,
    )
    with db.options(device="cpu"), pytest.raises(compare.MismatchError, match=message):
        compare.run(program, compare.Settings.draw(0), "cpu", 0)
