"""Expression trees over the elementwise table, against a loop in plain Python."""

import operator

import numpy as np
import pytest

import dnnbind as db
from dnnbind._backends.cuda.jit.compile import machine_code
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.elementwise.expression import Input, Scalar, apply, evaluation_order, inputs_for
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import OWN, Operation
from tests.helpers.support import (
    any_view,
    h100_executable,
    needs_cudnn,
    no_kernel,
    numpy_dtype,
    problem_of,
)

DTYPES = "bool", "int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"
# On small whole numbers these are exact in any type, so that a comparison cannot tip over.
EXACT = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "less": operator.lt,
    "not_equal": operator.ne,
    "relu": lambda x: max(x, 0),
    "where": lambda condition, a, b: a if condition else b,
}
SCALARS = {"float32": 2.0, "int8": -3, "bool": True}


def describe(a, b, c, tree):
    root = build(tree, [*inputs_for(a, b, c), *map(Scalar, range(3), map(as_dtype, SCALARS))])
    return ElementwiseProblem.of(root, [a, b, c], a.packed(a.device, root.dtype))


TREE = Operation("tree", describe, dict.fromkeys("abc", OWN))


def evaluate(a, b, c, tree, scalars):
    return dispatch(TREE, (a, b, c), (tree,), tuple(scalars), None, None)


def build(tree, leaves):
    """A tree is the position of a leaf, or a row's name and then its arguments."""
    if isinstance(tree, int):
        return leaves[tree]
    return apply(tree[0], *(build(each, leaves) for each in tree[1:]))


def random_tree(rng, depth):
    if not depth:
        return int(rng.integers(6))
    name = str(rng.choice(list(EXACT)))
    arity = {"relu": 1, "where": 3}.get(name, 2)
    return name, *(random_tree(rng, rng.integers(max(depth - 2, 0), depth)) for _ in range(arity))


def random_case(seed):
    rng = np.random.default_rng(seed)
    arrays = [
        rng.integers(-4, 5, shape).astype(numpy_dtype(rng.choice(DTYPES)))
        for shape in ((3, 37), (37,), (3, 1))
    ]
    while True:
        tree = random_tree(rng, 3)
        try:
            return arrays, tree, problem_of(evaluate, *arrays, tree, SCALARS.values())
        except TypeError:  # it does arithmetic on bool
            continue


def python_value(tree, leaves):
    """Return a NumPy scalar. The types follow PyTorch's promotion, with half types as float32."""
    if isinstance(tree, int):
        return leaves[tree]
    name, values = tree[0], [python_value(each, leaves) for each in tree[1:]]
    condition = [bool(values.pop(0))] if name == "where" else []
    common = np.result_type(*([v for v in values if v.dtype.kind == "f"] or values))
    if name == "relu" and common.kind != "f":
        common = np.dtype("float32")
    result = EXACT[name](*condition, *(value.astype(common).item() for value in values))
    return np.bool_(result) if name in ("less", "not_equal") else np.array(result).astype(common)


@pytest.mark.parametrize("seed", range(40))
def test_random_trees(seed, device):
    (arrays, tree, _), rng = random_case(seed), np.random.default_rng(seed)
    result = evaluate(*(any_view(rng, each) for each in arrays), tree, SCALARS.values()).numpy()
    wide = [each.astype("float32") if each.itemsize == 2 else each for each in arrays]
    scalars = [np.array(value, dtype) for dtype, value in SCALARS.items()]
    expected = np.array([python_value(tree, [*each, *scalars]) for each in np.broadcast(*wide)])
    np.testing.assert_array_equal(result.ravel(), expected, str(tree), strict=True)


@needs_cudnn
@pytest.mark.parametrize("seed", range(6))
def test_random_trees_compile(seed):
    images = []

    def compiler(*source):
        images.append(machine_code(*source, "sm_90")[0])
        return no_kernel(*source)

    h100_executable(random_case(seed)[2], compiler=compiler)
    assert [image[:4] for image in images] == [b"\x7fELF"]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_wide_integers_keep_every_bit(dtype, device):
    def describe(a):
        total = apply("add", *inputs_for(a), Scalar(0, a.dtype))
        return ElementwiseProblem.of(total, [a], a.packed(a.device))

    operation, largest = Operation("add", describe, {"a": OWN}), int(np.iinfo(dtype).max)
    result = dispatch(operation, [db.asarray([1, 3], dtype=dtype)], (), (largest - 2,), None, None)
    assert result.tolist() == [largest - 1, np.iinfo(dtype).min]


def test_a_shared_node_is_evaluated_once():
    node = Input(0, as_dtype("float32"))
    for _ in range(200):
        node = apply("add", node, node)
    assert len(evaluation_order(node)) == 201


@pytest.mark.parametrize(
    ("dtypes", "message"), [(("bool", "bool"), "not bool"), (("uint64", "int8"), "no integer type")]
)
def test_types_that_do_not_add_up_are_refused(dtypes, message):
    with pytest.raises(TypeError, match=message):
        apply("add", *map(Input, range(2), map(as_dtype, dtypes)))
