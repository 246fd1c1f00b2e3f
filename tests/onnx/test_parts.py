"""Shape arithmetic, shapes that depend on values, control flow, and random numbers."""

import concurrent.futures

import numpy as np
import pytest
from scipy import stats

import dnnbind as db
from tests.onnx.models import assert_agree, assert_like_peer, floats, one_node, parse, peer, steps

_MASKED_SUM = """(float[N] x) => (float[M] kept, float[K] ramp) {
    zero = Constant<value_float = 0.0>()
    one = Constant<value_float = 1.0>()
    y = Tanh(x)
    positive = Greater(y, zero)
    found = NonZero(positive)
    places = Transpose(found)
    picked = GatherND(y, places)
    kept = Exp(picked)
    total = ReduceSum<keepdims = 0>(kept)
    count = Floor(total)
    range = Range(zero, count, one)
    ramp = Mul(range, total)
}"""


def vectors(*lengths):
    rng = np.random.default_rng(0)
    return [{"x": floats(rng, n)} for n in lengths]


def test_shape_arithmetic_takes_no_launch(device):
    text = """(float[N, C] x) => (float[A, B] y, int64[1] half) {
        shape = Shape(x)
        size = ReduceProd(shape)
        real = Cast<to = 1>(size)
        halved = Mul(real, factor)
        half = Cast<to = 7>(halved)
        target = Concat<axis = 0>(half, rest)
        positive = Relu(x)
        y = Reshape(positive, target)
    }"""
    feeds = [{"x": floats(np.random.default_rng(n), n, 6)} for n in (1, 4, 1)]
    model = assert_like_peer(parse(text, factor=np.float32(0.5), rest=[-1]), *feeds)
    assert steps(model, **feeds[1]) == ["relu"]


def test_values_that_give_shapes_split_the_model(device):
    model = assert_like_peer(parse(_MASKED_SUM), *vectors(9, 1, 0, 30, 9))
    text = model.explain(**vectors(9)[0])
    assert "Part 2 of 4, not compiled: NonZero node 'found'" in text


def test_independent_waits_share_one_split():
    text = """(float[N] x) => (int64[1, A] a, int64[1, B] b) {
        p = Relu(x)  a = NonZero(p)  n = Neg(x)  q = Relu(n)  b = NonZero(q)
    }"""
    assert "Part 3 of 3" in assert_like_peer(parse(text), *vectors(7)).explain(**vectors(7)[0])


def test_threads_call_one_model_at_once(device):
    model, session = db.onnx.load(parse(_MASKED_SUM)), peer(parse(_MASKED_SUM))

    def work(feed):
        stream = db.Stream(device)
        for _ in range(5):
            assert_agree(model(**feed, stream=stream), session.run(None, feed))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, vectors(*[5, 12] * 4)))) == 8


def test_a_condition_on_shapes_stays_in_one_part(device):
    text = """(float[N, C] x) => (float y) {
        shape = Shape<start = 1>(x)
        is_single = Equal(shape, one)
        z = If(is_single) <
            then_branch = a () => (float t) { t = Squeeze(x, one) },
            else_branch = b () => (float t) { t = Identity(x) }
        >
        y = Sigmoid(z)
    }"""
    proto = parse(text, one=[1])
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    for branch in proto.graph.node[2].attribute:
        branch.g.output[0].type.tensor_type.ClearField("shape")
    feeds = [{"x": np.ones((3, n), "float32")} for n in (1, 2)]
    assert steps(assert_like_peer(proto, *feeds), **feeds[1]) == ["sigmoid"]


def test_nested_conditions_on_values_run_only_their_branch(device):
    text = """(float[N] x) => (float[M] y) {
        total = ReduceSum<keepdims = 0>(x)
        is_positive = Greater(total, zero)
        is_large = Greater(total, ten)
        y = If(is_positive) <
            then_branch = a () => (float[M] t) {
                t = If(is_large) <
                    then_branch = c () => (float[M] u) { u = Gather(x, far) },
                    else_branch = d () => (float[M] u) { u = Identity(stored) }
                >
            },
            else_branch = b () => (float[M] t) {
                found = NonZero(x)  flat = Reshape(found, open)  t = Cast<to = 1>(flat)
            }
        >
    }"""
    weights = {"zero": np.float32(0), "ten": np.float32(10), "stored": np.float32([1, 2])}
    feeds = [{"x": np.float32(x)} for x in ([1], [-1, 0, -2], [5] * 6, [1])]
    assert_like_peer(parse(text, far=[5], open=[-1], **weights), *feeds)


@pytest.mark.parametrize("count", [0, 2, 9])
def test_a_loop_carries_scans_and_stops(count, device):
    text = """(float[3] x, int64 count) => (float[3] last, float[N, 3] all) {
        step = Abs(x)
        last, all = Loop(count, yes, x) <body = b (int64 i, bool on, float[3] old)
            => (bool goes_on, float[3] new, float[3] seen) {
            new = Add(old, step)
            goes_on = Less(i, four)
            index = Cast<to = 1>(i)
            seen = Mul(new, index)
        }>
    }"""
    feed = vectors(3)[0] | {"count": np.array(count)}
    assert_like_peer(parse(text, yes=True, four=4), feed)


def test_a_scan_follows_its_axes_and_directions(device):
    text = """(float[3] start, float[3, N] x) => (float[3] last, float[3, N] all) {
        last, all = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[3] old, float[3] row) => (float[3] new, float[3] seen) {
                sum = Add(old, row)  new = Tanh(sum)  seen = Neg(new)
            }>
    }"""
    rng = np.random.default_rng(0)
    assert_like_peer(parse(text), {"start": floats(rng, 3), "x": floats(rng, 3, 5)})


def test_sequences_work_inside_a_model(device):
    text = """(float[N] x) => (float[M] y) {
        parts = SplitToSequence(x, two)
        first = SequenceAt(parts, zero)
        negated = Neg(first)
        fewer = SequenceErase(parts, zero)
        more = SequenceInsert(fewer, negated)
        y = ConcatFromSequence<axis = 0>(more)
    }"""
    assert_like_peer(parse(text, two=2, zero=0), *vectors(5, 2))


def test_local_functions_take_their_callers_attributes(device):
    text = """(float[N] x) => (float[N] y) { t = local.Twice<slope = 0.5>(x)  y = local.Leaky(t) }
    <domain: "local", opset_import: ["": 18]>
    Leaky <a: float = 0.1> (x) => (y) { y = LeakyRelu<alpha: float = @a>(x) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Twice <slope> (x) => (y) { t = local.Leaky<a: float = @slope>(x)  y = Add(t, t) }"""
    assert db.onnx.load(parse(text))([-10.0, 3.0])[0].tolist() == pytest.approx([-1, 6])


def test_results_are_the_callers_own(device):
    text = (
        "(float[2] x) => (float[2] a, float[2] b, float[2] c) { a = Identity(x) b = Identity(x) }"
    )
    model, x = db.onnx.load(parse(text, c=np.float32([3, 4]))), db.asarray([1.0, 2.0])
    for _ in range(2):
        results = model(x)
        assert [each.tolist() for each in results] == [[1, 2], [1, 2], [3, 4]]
        for each in results[::2]:
            each.fill(0)
        assert results[1].tolist() == x.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "attributes", "law"),
    [
        ("RandomNormal", {"mean": 2.0, "scale": 3.0}, stats.norm(2, 3)),
        ("RandomUniform", {"low": -1.0, "high": 4.0}, stats.uniform(-1, 5)),
    ],
)
@pytest.mark.parametrize("like", [False, True])
def test_random_operators_follow_their_law_and_their_seed(name, attributes, law, like, device):
    def loaded(seed):
        if like:
            arguments = f"{name}Like", 18, np.zeros(4000, "float32")
            proto, feed = one_node(*arguments, seed=seed, **attributes)
        else:
            proto, feed = one_node(name, 18, shape=[4000], seed=seed, **attributes)
        model = db.onnx.load(proto)
        return [model(**feed)[0].tolist() for _ in range(3)]

    draws = loaded(7.0)
    assert stats.kstest(np.ravel(draws), law.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(draws)[np.triu_indices(3, 1)]).max() < 0.07
    assert draws == loaded(7.0)
    assert draws != loaded(8.0)
    assert loaded(None) != loaded(None)


def test_discrete_draws_have_their_probabilities(device):
    p = np.float32([[0.1, 0, 0.6, 0.3], [0, 0, 0, 1]])
    logits = np.log(np.maximum(p, 1e-30))
    proto, feed = one_node("Multinomial", 18, logits, sample_size=5000, seed=1.0)
    shares = [
        np.bincount(row, minlength=4) / 5000 for row in db.onnx.load(proto)(**feed)[0].numpy()
    ]
    np.testing.assert_allclose(shares, p, atol=0.03)
    proto, feed = one_node("Bernoulli", 18, np.tile(p, (5000, 1, 1)), seed=1.0)
    np.testing.assert_allclose(db.onnx.load(proto)(**feed)[0].numpy().mean(0), p, atol=0.03)
