"""The elementwise functions that have NumPy's names, against NumPy and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy import special

import dnnbind as db
from dnnbind._dispatch.plan import plan_cache
from tests.compiler.checks import steps_of
from tests.helpers.support import (
    DTYPES,
    FLOATS,
    INTEGERS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    numpy_dtype,
    random_shape,
    random_values,
)

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error::FutureWarning")]

NUMBERS = (*INTEGERS, *FLOATS)
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
#: The functions whose results are NumPy's to the bit: the number of operands, and their dtypes.
EXACT = {
    **dict.fromkeys(("abs", "floor", "ceil", "isnan", "logical_not"), (1, DTYPES)),
    **dict.fromkeys(("negative", "sign", "round"), (1, NUMBERS)),
    **dict.fromkeys(("add", "subtract", "multiply"), (2, INTEGERS)),
    **dict.fromkeys(("floor_divide", "remainder"), (2, NUMBERS)),
    **dict.fromkeys(("maximum", "minimum", "logical_and", "logical_or", *COMPARISONS), (2, DTYPES)),
    **dict.fromkeys(("clip", "where"), (3, DTYPES)),
    "trunc": (1, DTYPES),
    "fmod": (2, NUMBERS),
}
SMOOTH = {
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": np.reciprocal,
    "exp": np.exp,
    "log": np.log,
    "erf": special.erf,
    "sin": np.sin,
    "cos": np.cos,
}
#: Those that NumPy computes on the CPU, so that PyTorch is the reference.
LIKE_PYTORCH = "tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh expm1 log1p"


def numpy_result(name, *operands):
    """bfloat16 goes through float32, as NumPy has no such type of its own."""
    is_bfloat16 = [getattr(each, "dtype", None) == numpy_dtype("bfloat16") for each in operands]
    wide = [
        each.astype("float32") if b else each for each, b in zip(operands, is_bfloat16, strict=True)
    ]
    with np.errstate(all="ignore"):
        result = np.asarray(getattr(np, name)(*wide))
        return result.astype("bfloat16") if any(is_bfloat16) and result.dtype != bool else result


def assert_equal(result, expected, signed_zeros=True):
    """Compare shape, dtype and values. All NaNs are alike."""
    actual, expected = np.asarray(result), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.name in FLOATS:
        actual, expected = as_float64(actual), as_float64(expected)
    np.testing.assert_array_equal(actual, expected)
    if signed_zeros:
        np.testing.assert_array_equal(*(np.signbit(x[expected == 0]) for x in (actual, expected)))


def assert_like_numpy(name, result, *operands):
    assert_equal(result, numpy_result(name, *operands), name not in ("maximum", "minimum", "clip"))


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        sizes = [0.0, 1e-7, 0.1, 0.3, 0.5, 1, 1.5, 2.5, 3, 7, 1000.5, 60_000, np.inf, np.nan]
        return np.array([*sizes, *np.negative(sizes)]).astype(numpy_dtype(dtype))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 2**53, 2**53 + 1, high // 2, high - 1, high
    return np.array([value for value in values if low <= value <= high], dtype)


def sampled_cases():
    """Yield a float and an integer type for each function, and more for the divisions."""
    rng = np.random.default_rng(0)
    for name, (_, dtypes) in EXACT.items():
        groups = [[d for d in dtypes if d in FLOATS], [d for d in dtypes if d not in FLOATS]]
        chosen = [str(rng.choice(group)) for group in groups if group]
        if name in ("floor_divide", "remainder", "fmod"):
            chosen = ["int8", "int32", "uint32", "int64", "float16", "float32", "float64"]
        yield from ((name, dtype) for dtype in chosen)


@pytest.mark.parametrize(("name", "dtype"), list(sampled_cases()))
def test_every_combination_of_edge_values(name, dtype):
    operands = np.meshgrid(*[edge_values(dtype)] * EXACT[name][0])
    assert_like_numpy(name, getattr(db, name)(*operands), *operands)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(EXACT)))
def test_random_views(seed, name):
    rng, (arity, dtypes) = np.random.default_rng(seed), EXACT[name]
    dtype, shape = str(rng.choice(dtypes)), random_shape(rng, rng.integers(1, 5))
    shapes = [shape, shape[1:], (*shape[:-1], 1)][:arity]
    operands = [random_values(rng, each, dtype) for each in shapes]
    out = any_out(rng, shape, numpy_result(name, *operands).dtype.name) if seed % 2 else None
    result = getattr(db, name)(*(any_view(rng, each) for each in operands), out=out)
    assert out is None or result is out
    assert_like_numpy(name, result, *operands)


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_division_over_the_whole_range(name, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(2, 20_000)) * 10 ** rng.uniform(-12, 12, (2, 20_000))).astype(dtype)
    a[::2] = b[::2] * rng.integers(-99, 99, 10_000)  # where a quotient is nearly whole
    assert_like_numpy(name, getattr(db, name)(a, b), a, b)


@pytest.mark.parametrize(("seed", "name"), list(enumerate([*SMOOTH] * 2)))
def test_smooth_functions(seed, name):
    rng, dtype = np.random.default_rng(seed), FLOATS[(seed + seed // len(SMOOTH) * 2) % 4]
    values = np.concatenate(
        [edge_values(dtype), rng.uniform(-9, 9, 999).astype(numpy_dtype(dtype))]
    )
    with np.errstate(all="ignore"):
        expected = SMOOTH[name](as_float64(values))
        expected = np.where(np.isinf(expected.astype(values.dtype)), expected * np.inf, expected)
    assert_close(getattr(db, name)(any_view(rng, values)), expected, dtype, scale=1e-3)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(LIKE_PYTORCH.split() * 2)))
def test_functions_against_pytorch(seed, name):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 4]
    spread = rng.uniform(-1, 1, 999) * 10 ** rng.uniform(-3, 1, 999)
    values = np.concatenate([edge_values(dtype), spread.astype(numpy_dtype(dtype))])
    expected = getattr(torch, name)(torch.from_numpy(as_float64(values))).numpy()
    with np.errstate(all="ignore"):
        expected = np.where(np.isinf(expected.astype(values.dtype)), expected * np.inf, expected)
    assert_close(getattr(db, name)(any_view(rng, values)), expected, dtype)


def wrapped(numbers, dtype):
    return np.array([number % 2**64 for number in numbers], "uint64").astype(dtype)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint16", "int64", "uint64"])
def test_integer_powers_and_shifts(dtype):
    def power(base, exponent):
        return pow(base, abs(exponent), 2**64) if exponent >= 0 or abs(base) == 1 else 0

    bits, values = np.iinfo(dtype).bits, edge_values(dtype)
    a, b = (x.ravel() for x in np.meshgrid(values, np.r_[values, wrapped([bits - 1, bits], dtype)]))
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    assert_equal(db.power(a, b), wrapped([power(*pair) for pair in pairs], dtype))
    counts = [(x, n if 0 <= n < bits else bits) for x, n in pairs]
    assert_equal(db.asarray(a) << b, wrapped([x << n for x, n in counts], dtype))
    assert_equal(db.asarray(a) >> b, wrapped([x >> n for x, n in counts], dtype))


def test_integer_powers_of_and_by_numbers():
    a = db.asarray([3, -1, 0, 1])
    assert (a**39).tolist() == [3**39, -1, 0, 1]
    assert (a**-3).tolist() == [0, -1, 0, 1]
    assert (2**a).tolist() == [8, 0, 1, 2]


def test_fmod_has_the_sign_of_the_dividend():
    a, b = [7, -7, 7, -(2**63), 2**53 + 1], [-3, 3, 0, -1, 2]
    assert db.fmod(a, b).tolist() == [1, -1, 0, 0, 1]


def test_compiled_functions_keep_integer_arithmetic():
    def fn(x, n):
        # For floats, this would spell out a sigmoid.
        inverse = (1 + db.exp(-x).to(dtype="int64")) ** -1
        return inverse, (n**2 ^ n << 3) >> 1, db.fmod(db.trunc(db.sinh(x)), 2) + db.log1p(x * x)

    x, n = db.asarray([-2.0, 0.25, 3.0]), db.asarray([-5, 2**31 + 1, 3])
    steps_of(fn, x, n)
    assert db.compile(fn)(x, n)[0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_erf_is_within_a_few_ulps(dtype):
    values = np.r_[np.linspace(-7, 7, 50_001), np.geomspace(1e-30, 1, 9999), -0.0].astype(dtype)
    result, expected = db.erf(values).numpy(), np.array([*map(math.erf, values)], dtype)
    np.testing.assert_array_max_ulp(result, expected, 4)
    assert np.signbit(result[-1])


def test_the_tail_of_gelu_keeps_its_digits():
    x = np.linspace(-37, 9, 9999)
    np.testing.assert_allclose(db.activation(x, "gelu"), x * special.ndtr(x), rtol=1e-12)


@pytest.mark.parametrize(("dtype", "decimals"), [("float32", 2), ("float64", 1), ("float64", -2)])
def test_floats_round_to_decimals(dtype, decimals):
    values = np.r_[edge_values(dtype), np.arange(-4000, 4000) / 8].astype(dtype)
    assert_like_numpy("round", db.round(values, decimals), values, decimals)
    if decimals > 0:
        assert db.round(np.finfo(dtype).max, decimals).item() == np.finfo(dtype).max


@pytest.mark.parametrize(
    ("dtype", "decimals"), [("int8", -2), ("int64", -1), ("uint64", -19), ("int16", 400)]
)
def test_integers_round_exactly(dtype, decimals):
    values = np.r_[edge_values(dtype), np.arange(-125, 126, 5).astype(dtype)]
    expected = np.array([round(value, decimals) % 2**64 for value in values.tolist()], "uint64")
    assert_equal(db.round(values, decimals), expected.astype(dtype))


# Numbers and lists


@pytest.mark.parametrize("name", ["add", "multiply", "floor_divide", "maximum", "equal"])
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_wide_numbers_keep_every_bit(name, dtype):
    values = edge_values(dtype)
    for number in (2**53 + 1, int(values[0]), int(values[-1]), values[-2], True):
        assert_like_numpy(name, getattr(db, name)(number, values), number, values)


@pytest.mark.parametrize(
    ("name", "dtype"),
    list(zip(COMPARISONS, ("uint8", "bool", "int64", "int32", "uint64", "int8"), strict=True)),
)
def test_integers_compare_with_any_number(name, dtype):
    values = edge_values(dtype)
    numbers = 0, 1, -1, 256, 2**53 + 1, 0.5, 1.0, 2.0**31 - 1, np.nan, -np.inf, np.int64(-1)
    for number in (*numbers, *([2**63, 2**64, -(10**400)] if dtype != "bool" else [])):
        assert_like_numpy(name, getattr(db, name)(values, number), values, number)


@pytest.mark.parametrize("name", ["equal", "less", "floor_divide", "remainder"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_python_number_is_rounded_to_the_floats(name, dtype):
    values = edge_values(dtype)
    for number in (0.1, 0.3, 0.0, -0.0, 1e-9, 60_001, 1e6):
        assert_like_numpy(name, getattr(db, name)(values, number), values, number)


def test_a_numpy_scalar_is_compared_as_it_is():
    tenth = db.asarray([0.1])
    assert [db.equal(tenth, n).item() for n in (np.float32(0.1), np.float64(0.1))] == [True, False]
    assert db.equal(db.asarray([0.1], dtype="bfloat16"), 0.1).item()


def test_a_list_is_not_rounded_to_integers():
    a = db.asarray([0, 255], dtype="uint8")
    assert db.equal(a, [0.4, 255.0]).tolist() == [False, True]
    assert db.less([-1, 300], a).tolist() == [True, False]
    assert db.equal(db.asarray([True, True]), [1, 2]).tolist() == [True, False]
    assert db.logical_and(a, [1, 1e-60]).tolist() == [False, True]
    assert db.logical_or(a, 0.25).tolist() == [True, True]
    assert db.add(np.zeros(2, "uint64"), [2**64 - 1, 1]).tolist() == [2**64 - 1, 1]
    with pytest.raises(TypeError, match=r"entry of b is the float 0\.5"):
        db.plan(db.add, a, [1, 2])(a, [0.5, 2])


def test_a_bool_out_does_not_decide_the_dtype_of_lists():
    a, out = db.asarray([0.25, 0.75]), db.empty(2, dtype="bool")
    assert db.less([0.25, 0.75], [0.5, 0.5], out=out).tolist() == [True, False]
    assert db.isnan([1.0, np.nan], out=out).tolist() == [False, True]
    assert db.plan(db.less, a, a)(a, [0.5, 0.5], out=out).tolist() == [True, False]


def test_lists_and_numbers_alone_find_a_dtype():
    assert_equal(db.add([1, 2], 3), np.array([4, 5]))
    assert_equal(db.maximum([1, 2], 1.5), np.array([1.5, 2], "float32"))
    assert_equal(db.subtract(4, np.int8(3)), np.int8(1))
    assert_equal(db.abs(-2), np.int64(2))
    assert_equal(db.less(1, 1.5), np.True_)


def test_other_libraries_integers_take_numbers(device):
    theirs = torch.tensor([2**53 + 1, 3], device=device)
    assert db.add(theirs, 2**53).tolist() == [2**54 + 1, 2**53 + 3]
    assert db.add(memoryview(np.array([255], "uint8")), 2).tolist() == [1]


def test_a_new_integer_needs_no_new_plan():
    x = db.asarray([1])
    db.where(x < 7, x + 7, 7)
    misses = plan_cache().misses
    assert [db.where(x < n, x + n, n).item() for n in (-(2**63), 2**62)] == [-(2**63), 2**62 + 1]
    assert plan_cache().misses == misses


def test_the_bounds_of_clip():
    a = db.asarray([0, 5, 255], dtype="uint8")
    assert db.clip(a, -1, 300).tolist() == db.clip(a).tolist() == [0, 5, 255]
    assert db.clip(a, 3).tolist() == db.clip(a, min=3, max=None).tolist() == [3, 5, 255]
    assert db.clip(a, a_max=9).tolist() == db.clip(a, None, [9, 9, 9]).tolist() == [0, 5, 9]
    assert db.clip(a, 9, 3).tolist() == [3, 3, 3]
    assert db.clip(7, a, 200).tolist() == [7, 7, 200]
    assert db.clip(a, 1, 6, out=a).tolist() == [1, 5, 6]
    assert db.clip(a).ptr != a.ptr


def test_the_branches_of_where():
    mask, half = db.asarray([True, False]), db.asarray([1, 2], dtype="float16")
    assert_equal(db.where(mask, half, -np.inf), np.array([1, -np.inf], "float16"))
    assert_equal(db.where(mask, -0.0, half), np.array([-0.0, 2], "float16"))
    assert_equal(db.where(mask, 2**53 + 1, 0), np.array([2**53 + 1, 0]))
    assert_equal(db.where(mask, 1, 0.5), np.array([1, 0.5], "float32"))
    assert_equal(db.where(mask, False, True), np.array([False, True]))
    assert_equal(db.where(mask, 1, np.float64(0.1)), np.array([1, 0.1]))
    assert_equal(db.where(mask, 3, 4, out=half), np.array([3, 4], "float16"))
    assert db.where([1e-60, 0], 1, 0).tolist() == [1, 0]
    assert db.where(False, half, 0).tolist() == [0, 0]


# The rules for all operations


def test_results_keep_the_first_operands_order():
    x = db.zeros((2, 3, 4, 5), layout="NHWC")
    results = db.exp(x), x > 0, db.where(x > 0, 1.0, 0.0), db.clip(x, 0, 1), db.round(x, 1)
    assert {result.layout for result in results} == {"NHWC"}
    assert db.isnan(db.zeros((2, 3)).T).strides == (1, 3)


@pytest.mark.parametrize("name", [*EXACT, *SMOOTH])
def test_empty_operands(name):
    operands = [db.zeros((0, 3)), db.zeros(3), 1][: EXACT.get(name, [1])[0]]
    assert getattr(db, name)(*operands).shape == (0, 3)


def test_a_capture_reads_fresh_values():
    x, out = db.asarray([1, 2, 3]), db.empty(3, dtype="int64")
    graph = db.capture(lambda: db.where(x % 2 == 1, -x, 2**60 + 1, out=out))
    x.fill([5, 4, 5])
    graph()
    assert out.tolist() == [-5, 2**60 + 1, -5]


BYTES, MASK, REALS = np.ones(2, "uint8"), np.ones(2, "bool"), np.ones(2, "float32")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.sqrt(BYTES), TypeError, "a is uint8.*asarray"),
        (lambda: db.reciprocal(BYTES), TypeError, "a is uint8"),
        (lambda: db.divide(BYTES, 0.5), TypeError, "a is uint8, but divide takes"),
        (lambda: db.power(BYTES, 0.5), TypeError, r"exponent is the float 0\.5.*uint8"),
        (lambda: db.power(BYTES, -1), OverflowError, "exponent is -1"),
        (lambda: db.power(MASK, MASK), TypeError, "a is bool"),
        (lambda: db.tan(BYTES), TypeError, "a is uint8"),
        (lambda: db.asarray(REALS) << 1, TypeError, "left_shift takes integers"),
        (lambda: db.asarray(MASK) >> MASK, TypeError, "a is bool"),
        (lambda: db.negative(MASK), TypeError, "a is bool"),
        (lambda: db.add(MASK, 2), TypeError, "a is bool"),
        (lambda: db.maximum(MASK, 2), TypeError, "b is the integer 2.*bool"),
        (lambda: db.multiply(2.0, BYTES), TypeError, r"a is the float 2\.0.*uint8"),
        (lambda: db.add(BYTES, 256), OverflowError, "b is 256.*0 to 255"),
        (lambda: db.add(BYTES, np.int8(-1)), OverflowError, "b is -1"),
        (lambda: db.add(BYTES, [1, 256]), OverflowError, "entry of b is 256"),
        (lambda: db.add(BYTES, [1, 0.5]), TypeError, "entry of b"),
        (lambda: db.add([1], 2**63), OverflowError, "int64"),
        (lambda: db.add([0.5], [1], out=BYTES[:1]), TypeError, "entry of a"),
        (lambda: db.equal(BYTES, REALS), TypeError, "b is float32, but a is uint8"),
        (lambda: db.equal(BYTES.astype("uint64"), [-1, 0]), OverflowError, "entry of b"),
        (lambda: db.less(REALS, None), TypeError, "b must be"),
        (lambda: db.less(REALS, 1, out=REALS), TypeError, "bool"),
        (lambda: db.less(REALS.astype(numpy_dtype("float8_e5m2")), 1), TypeError, "no arithmetic"),
        (lambda: db.clip(BYTES, 0.5), TypeError, "a_min is the float"),
        (lambda: db.clip(BYTES, 300), OverflowError, "a_min is 300"),
        (lambda: db.clip(BYTES, 0, min=1), ValueError, "a_min and min"),
        (lambda: db.where(MASK, BYTES, REALS), TypeError, "y is float32, but x is uint8"),
        (lambda: db.where(MASK, BYTES, -1), OverflowError, "y is -1"),
        (lambda: db.where(MASK, np.ones(3), 0), ValueError, r"\(2,\) and \(3,\)"),
        (lambda: db.round(REALS, 1.0), TypeError, "decimals"),
        (lambda: db.round(REALS, 39), ValueError, "at least -38 and at most 38"),
        (lambda: db.round(BYTES, -3), ValueError, "at least -2 for uint8"),
        (lambda: db.round(MASK, -1), ValueError, "decimals"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
