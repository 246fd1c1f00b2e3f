"""Shapes are inferred, and mistakes are found, before cuDNN hears of a graph. No GPU is needed."""

import itertools

import pytest

from dnnbind.bindings import cudnn
from dnnbind.bindings.cudnn._backend import Descriptor
from dnnbind.bindings.cudnn._engines import engines
from tests.helpers.support import described_h100, needs_cudnn

pytestmark = needs_cudnn


@pytest.fixture
def g():
    return cudnn.OperationGraph(described_h100().cudnn().target)


def test_results_follow_the_layout_of_their_input(g):
    x, w = g.tensor((2, 8, 9, 9), "float16", "NHWC"), g.tensor((4, 4, 3, 3), "float16", "NHWC")
    y = g.convolution(x, w, stride=2, padding="same", groups=2)
    assert (y.shape, y.strides, y.dtype) == ((2, 4, 5, 5), (100, 1, 20, 4), "float32")
    assert g.pointwise("CMP_GT", g.tensor((4, 1, 1)), y).strides == y.strides
    assert g.pointwise("CMP_GT", y, 0).dtype == "bool"
    assert g.reduction("ADD", y, (0, -1)).shape == (1, 4, 5, 1)
    assert g.resample("MAXPOOL", y, [2, 1]).shape == (2, 4, 2, 5)
    assert (
        g.convolution_backward_data(g.tensor(y.shape, "float16"), w, (2, 4, 7, 7)).layout == "NCHW"
    )
    assert g.reshape(y, (2, 4, -1)).strides == (100, 1, 4)
    assert g.matmul(g.tensor((3, 1, 5, 6)), g.tensor((2, 6, 7))).shape == (3, 2, 5, 7)
    z = g.output(g.pointwise("EXP", x), "bfloat16", "NCHW", name="z")
    assert (z.name, z.strides, z.nbytes) == ("z", (648, 81, 9, 1), 2592)


def half(g, *shape):
    return g.tensor(shape, "float16")


def bad(g, *shape, dtype="float16", **keywords):
    return g.tensor(shape, dtype, name="bad", **keywords)


def attend(g, k=None, **keywords):
    q = half(g, 2, 4, 8, 16)
    return g.attention(q, k or q, q, **keywords)


def norm_gradient(g):
    x, small = half(g, 4, 8, 8), g.tensor((1, 8, 1))
    return g.norm_backward("BATCH_NORM", x, x, small, small, small)[0]


def attend_backward(g, stats):
    return g.attention_backward(*[half(g, 2, 4, 8, 16)] * 5, stats)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda g: bad(g, 2, 0), "no empty tensor"),
        (lambda g: bad(g, 2, 2, dtype="int16"), "cuDNN has float16"),
        (lambda g: bad(g, 2, 2, layout="NHWC"), "3 to 5 axes"),
        (lambda g: bad(g, 2, 2, strides=(1,)), "stride for each axis"),
        (lambda g: bad(g, 2, 2, strides=(0, 1)), "positive stride"),
        (lambda g: bad(g, 2, 3, 4, layout="NHWC", strides=(12, 4, 1)), "not NHWC"),
        (lambda g: bad(g, 2, alignment=1), "at least 2"),
        (lambda g: (bad(g, 1), bad(g, 1)), "already"),
        (lambda g: g.scalar(2**31, "int32", name="bad"), "at most"),
        (lambda g: g.output(bad(g, 4)), "in memory already"),
        (lambda g: g.output(g.pointwise("EXP", half(g, 2, 2)), strides=(1, 1), name="bad"), "writ"),
        (lambda g: g.convolution(half(g, 1, 8, 5, 5), bad(g, 4, 4, 3, 3)), "pass groups=2"),
        (lambda g: g.convolution(half(g, 1, 8, 5, 5), bad(g, 4, 8, 3)), "rank"),
        (lambda g: g.convolution(half(g, 1, 8, 2, 2), bad(g, 4, 8, 3, 3)), "filter spans"),
        (lambda g: g.convolution(half(g, 1, 8, 5), bad(g, 4, 8, 3, dtype="int8")), "one dtype"),
        (lambda g: g.convolution_backward_data(bad(g, 1, 4, 9), half(g, 4, 8, 3), (1, 8, 5)), "dy"),
        (
            lambda g: g.convolution_backward_filter(half(g, 1, 8, 5), bad(g, 1, 4, 9), (4, 8, 3)),
            "dy",
        ),
        (lambda g: g.resample("MAXPOOL", bad(g, 4, 4), 2), "N, C"),
        (lambda g: g.matmul(half(g, 4, 5), bad(g, 4, 5)), "K, N"),
        (lambda g: g.matmul(half(g, 2, 4, 5), bad(g, 3, 5, 4)), "broadcast"),
        (lambda g: g.matmul(g.pointwise("EXP", half(g, 4, 4)), bad(g, 4, 4)), "pointwise takes a"),
        (lambda g: g.pointwise("ADD", half(g, 4, 5), bad(g, 4)), "broadcast"),
        (lambda g: g.matmul(*[bad(g, 4, 4, dtype="int64")] * 2), "8-bit integers"),
        (lambda g: g.pointwise("LOGICAL_NOT", bad(g, 4)), "CMP_NEQ"),
        (lambda g: g.pointwise("BINARY_SELECT", 1, 2, bad(g, 4)), "CMP_NEQ"),
        (lambda g: g.norm_forward("RMS_NORM", bad(g, 4, 8, dtype="int8"), half(g, 8)), "floats"),
        (lambda g: g.reduction("ADD", bad(g, 4, 5), 2), "no axis"),
        (lambda g: g.reshape(bad(g, 4, 5), (3, -1)), "elements"),
        (lambda g: g.reshape(bad(g, 2, 3, 4, layout="NHWC"), (2, 12)), "take a copy"),
        (lambda g: g.norm_forward("LAYER_NORM", half(g, 4, 8), bad(g, 4)), "axes must be 1"),
        (lambda g: g.norm_forward("BATCH_NORM", half(g, 4, 8, 8), bad(g, 8)), "1, C, 1"),
        (lambda g: g.norm_forward("RMS_NORM", half(g, 4, 8), half(g, 8), bad(g, 1)), "bias"),
        (
            lambda g: g.norm_backward("RMS_NORM", *[half(g, 4, 8)] * 3, None, bad(g, 1, 1)),
            "float32",
        ),
        (lambda g: attend(g, bad(g, 2, 3, 8, 16)), "must divide"),
        (lambda g: attend(g, bad(g, 2, 4, 8, 32)), "the D of"),
        (lambda g: attend(g, bad(g, 2, 4, 8, 16, dtype="bfloat16")), "dtype"),
        (lambda g: attend(g, bad(g, 2, 4, 8, 16, layout="NHWC")), "stride 1"),
        (lambda g: attend(g, bad(g, 2, 4, 8, 16, strides=(640, 160, 20, 1))), "16 bytes"),
        (lambda g: (g.output(attend(g), layout="NHWC", name="bad"), g.build()), "stride 1"),
        (lambda g: attend(g, mask=bad(g, 8, 1)), "8 values in each row"),
        (lambda g: attend(g, mask=bad(g, 8, 8, strides=(16, 1))), "row-major"),
        (lambda g: attend(g, mask=bad(g, 8, 8, dtype="bool")), "floats"),
        (lambda g: attend(g, mask=bad(g, 8, 8, dtype="int8")), "floats"),
        (lambda g: g.attention(*[bad(g, 2, 4, 8, 16, dtype="float32")] * 3), "float16 or bfloat16"),
        (lambda g: attend(g, dropout=bad(g, 2, 4, 8, 8)), "BERNOULLI"),
        (lambda g: attend_backward(g, bad(g, 2, 4, 8, 1)), "float32"),
        (lambda g: g.rng("BERNOULLI", (4,), bad(g, 1)), "one int64"),
        (lambda g: g.pointwise("EXP", bad(cudnn.OperationGraph(g._target), 4)), "another graph"),
    ],
)
def test_a_mistake_names_its_tensor_before_any_native_call(g, mistake, words, monkeypatch):
    monkeypatch.setattr(Descriptor, "__init__", lambda *_: pytest.fail("a native call"))
    with pytest.raises(ValueError, match=words) as caught:
        mistake(g)
    assert "'bad'" in str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda g: cudnn.OperationGraph(7), TypeError, "cudnn.Handle"),
        (lambda g: cudnn.OperationGraph(g._target, "int8"), TypeError, "float32"),
        (lambda g: g.pointwise("SILU", half(g, 4)), ValueError, "SWISH_FWD"),
        (lambda g: g.pointwise("ADD", half(g, 4)), ValueError, "takes 2 inputs"),
        (lambda g: g.pointwise("ADD", 1, 2), ValueError, "needs a tensor"),
        (lambda g: g.pointwise("ADD", half(g, 4), [1]), TypeError, "declare it"),
        (lambda g: g.pointwise("ELU_FWD", half(g, 4), beta=2), TypeError, "takes alpha, not beta"),
        (lambda g: g.pointwise("GEN_INDEX", half(g, 4)), ValueError, "axis"),
        (lambda g: g.resample("BILINEAR", half(g, 1, 8, 4, 4), 2), ValueError, "a scale"),
        (lambda g: g.rng("NORMAL", (4,), 0, low=1), TypeError, "mean and std"),
        (lambda g: g.rng("BERNOULLI", (4,), 0, probability=2), ValueError, "0 to 1"),
        (lambda g: g.output(attend(g, return_stats=True)[1], "float16"), ValueError, "its dtype"),
        (lambda g: g.output(g.pointwise("EXP", half(g, 4)), "bool"), ValueError, "no bool"),
        (lambda g: g.pointwise("EXP", half(g, 4), dtype="bool"), ValueError, "no bool"),
        (lambda g: g.output(norm_gradient(g), "float32"), ValueError, "its dtype"),
        (lambda g: g.output(attend(g), "float32"), ValueError, "its dtype"),
        (
            lambda g: g.output(attend_backward(g, g.tensor((2, 4, 8, 1)))[1], "float32"),
            ValueError,
            "its dtype",
        ),
        (lambda g: attend(cudnn.OperationGraph(g._target, "float16")), ValueError, "in float32"),
        (lambda g: (half(g, 4), g.build()), ValueError, "no output"),
    ],
)
def test_other_mistakes(g, mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(g)


def test_a_result_that_nothing_reads_is_named(g):
    x = half(g, 4)
    g.output(g.pointwise("EXP", x))
    g.pointwise("ABS", x)
    with pytest.raises(ValueError, match="nothing reads <tensor 'abs_0'"):
        g.build()


@pytest.mark.parametrize("final", [attend, norm_gradient])
def test_nothing_follows_attention_or_the_gradient_of_a_norm(g, final):
    g.output(g.pointwise("ABS", final(g)))
    with pytest.raises(ValueError, match="runs no node after"):
        g.build()


def test_a_reshape_holds_its_source_to_its_strides(g):
    y = g.pointwise("EXP", half(g, 2, 3, 4))
    g.reshape(y, (6, 4))
    with pytest.raises(ValueError, match="keep its strides"):
        g.output(y, layout="NHWC")


def test_engines_are_listed_only_as_far_as_they_are_read(g, monkeypatch):
    x, w = (g.tensor(shape, "float16", "NHWC") for shape in ((1, 64, 14, 14), (64, 64, 3, 3)))
    g.output(g.convolution(x, w, padding=1), "float16")
    fetch, fetched = Descriptor.get_descriptors, []

    def counting(*args):
        fetched.append(len(found := fetch(*args)))
        return found

    monkeypatch.setattr(Descriptor, "get_descriptors", counting)
    listed = engines(g)
    first = next(listed)
    assert fetched == [1]
    ranks = [engine.rank for engine in itertools.chain([first], listed)]
    assert ranks == [f"choice {n}" for n in range(fetched[-1])]
    assert len(ranks) > 5
    with pytest.raises(ValueError, match="cannot be changed"):
        g.pointwise("EXP", x)
