"""The direct kernel, beside PyTorch and cuDNN."""

import itertools

import numpy as np
import pytest

import dnnbind as db
from dnnbind._backends import backend_for
from dnnbind._backends.cuda.ops.conv import direct
from dnnbind._backends.cuda.ops.conv.correlation import Correlation
from tests.helpers.random_calls import KINDS, random_call
from tests.helpers.support import (
    TOLERANCE,
    any_out,
    any_view,
    as_float64,
    assert_conv,
    awkward_view,
    problem_of,
    random_array,
    script_output,
    torch_transpose,
)

gpu = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(60))
def test_the_phases_add_up_to_the_dgrad(seed):
    """A plain loop replaces the kernel here."""
    call = random_call("data", seed)
    dy, w = (np.ascontiguousarray(as_float64(array)) for array in call.arrays.values())
    keywords = call.keywords | {"beta": 0}
    problem = problem_of(call.operation, dy, w, **keywords)
    result = np.zeros(problem.result.shape)
    work = Correlation.of(problem)
    lines, (group, output, source, *along) = work.lines, work.w_strides
    for phases in itertools.product(*(line.phases for line in lines)):
        axes = list(zip(lines, phases, strict=True))
        g, k, c = np.indices((keywords["groups"], work.group_outputs, work.group_inputs))
        inputs = dy.reshape(len(dy), -1, work.group_inputs, *(line.inputs for line in lines))
        sums = np.zeros((len(dy), *g.shape[:2], *(phase.outputs for phase in phases)))
        for tap in np.ndindex(*(phase.taps for phase in phases)):
            first = sum(line.w_start + phase.w_offset for line, phase in axes) + np.dot(tap, along)
            pixels = inputs
            for axis, ((line, phase), t) in enumerate(zip(axes, tap, strict=True), 3):
                at = phase.origin + np.arange(phase.outputs) * line.stride + t * line.dilation
                inside = ((at >= 0) & (at < line.inputs)).reshape(-1, *[1] * (5 - axis))
                pixels = pixels.take(at, axis, mode="clip") * inside
            weights = w.ravel()[first + g * group + k * output + c * source]
            sums += np.einsum("ngc...,gkc->ngk...", pixels, weights)
        offsets = np.ix_(
            *(p.y_offset + np.arange(p.outputs) * line.mem_strides.y for line, p in axes)
        )
        result.reshape(*result.shape[:2], -1)[:, :, sum(offsets)] += sums.reshape(
            len(dy), -1, *sums.shape[3:]
        )
    expected = call.expected - call.keywords["beta"] * np.nan_to_num(as_float64(call.start))
    np.testing.assert_allclose(result, expected, atol=1e-9)


@gpu
@pytest.mark.parametrize(
    ("kind", "seed"), [(k, s) for k in KINDS for s in range(2000, 2120 if k == "forward" else 2040)]
)
def test_the_direct_kernel_agrees_with_pytorch_and_cudnn(kind, seed, direct_engine):
    call = random_call(kind, seed)
    arrays = {name: any_view(call.rng, array) for name, array in call.arrays.items()}
    out = any_out(call.rng, call.start.shape, call.start.dtype.name)
    if reason := direct.objection(
        problem_of(call.operation, **call.arrays, out=call.start, **call.keywords)
    ):
        with pytest.raises(db.NotSupportedError, match=reason):
            call.operation(**arrays, **call.keywords, out=out)
        return
    results = []
    for engine in ("direct", "cudnn"):
        with db.options(engine=engine):
            results.append(
                call.operation(**arrays, **call.keywords, out=out.fill(call.start)).numpy()
            )
        call.check(results[-1], engine)
    atol = 2 * TOLERANCE[call.start.dtype.name] * call.scale
    np.testing.assert_allclose(*map(as_float64, results), rtol=0, atol=atol)


@gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("dtype", "channels", "w", "stride"),
    [
        ("float32", 3, (3, 3, 3, 3), 1),
        ("float16", 8, (8, 8, 3, 3), 1),
        ("float16", 144, (144, 1, 3, 3), 1),
        ("bfloat16", 68, (68, 1, 3, 3), 2),
        ("float32", 26, (52, 1, 7, 7), 1),
        ("float16", 8, (4, 8, 7, 7), 1),
        ("float64", 17, (17, 1, 5, 5), 1),
        ("float32", 64, (64, 8, 3, 3), 1),
        ("float32", 3, (24, 3, 7, 7), 2),
        ("float16", 2, (2, 1, 17, 11), 1),
    ],
)
def test_every_tile_of_common_layers(
    dtype, channels, w, stride, layout, direct_engine, monkeypatch
):
    """Widths of 24 to 27 make the rows' alignment take every value."""
    rng, offered = np.random.default_rng(0), direct.candidates
    w, bias = random_array(rng, w, dtype), random_array(rng, w[0], dtype)
    window = {
        "stride": stride,
        "padding": [n // 2 for n in w.shape[2:]],
        "activation": "leaky_relu",
    }
    window["groups"] = channels // w.shape[1]
    for nth, width in itertools.product(range(4), range(24, 28)):
        monkeypatch.setattr(direct, "candidates", lambda w, nth=nth: offered(w)[nth:] or offered(w))
        x = random_array(rng, (2, channels, 19, width), dtype)
        residual = random_array(rng, (2, len(w), *(-(-n // stride) for n in x.shape[2:])), dtype)
        views = [awkward_view(rng, array, layout) for array in (x, w, residual)]
        with db.options(workspace_limit=nth):  # which makes each a new plan
            y = db.conv2d(*views[:2], bias=bias, residual=views[2], **window)
        assert_conv(y, x, w, f"tile {nth}", bias=bias, residual=residual, **window)


@gpu
@pytest.mark.parametrize(
    "window",
    [
        {"stride": 7},
        {"dilation": 9},
        {"stride": 4, "dilation": 4},
        {"padding": 40},
        {"dilation": 30, "padding": 60},
        {"dilation": 200, "padding": 520, "stride": 3},
        {"stride": 2**63},
    ],
)
def test_windows_that_lie_far_apart(window, direct_engine):
    rng = np.random.default_rng(0)
    x, w = random_array(rng, (2, 3, 70, 61)), random_array(rng, (2, 3, 6, 5))
    reference = {"stride": 99} if window.get("stride") == 2**63 else window
    assert_conv(db.conv2d(x, w, **window), x, w, **reference)


@gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("flip", [False, True])
def test_a_filter_that_is_wider_than_the_image(flip, dtype, direct_engine):
    rng, window = np.random.default_rng(0), {"padding": [(4, 7), 5], "flip": flip}
    x, w = random_array(rng, (2, 3, 3, 4), dtype), random_array(rng, (32, 3, 11, 11), dtype)
    assert_conv(db.conv2d(x, w, **window), x, w, **window)


@gpu
@pytest.mark.parametrize(("taps", "stride"), [((16, 16), 16), ((2, 3), 5), ((70,), 64)])
def test_many_phases_take_one_launch(taps, stride, direct_engine):
    rng = np.random.default_rng(0)
    x, w = random_array(rng, (2, 3, *[5] * len(taps))), random_array(rng, (3, 2, *taps))
    bias = random_array(rng, 2)
    y = db.conv_transpose(x, w, stride=stride, bias=bias)
    assert_conv(y, x, w, stride=stride, bias=bias, by=torch_transpose)


@gpu
@pytest.mark.parametrize("far", [2**31, 2**32, 2**40])
def test_a_dilation_past_32_bits(far, direct_engine):
    x, w = np.arange(100, dtype="float32")[None, None], np.array([[[1, 2, 4]]], "float32")
    for result in (db.conv1d, db.conv_transpose):
        np.testing.assert_array_equal(result(x, w, padding=far, dilation=far).numpy(), 2 * x)


@gpu
def test_the_residual_may_be_out(direct_engine):
    rng = np.random.default_rng(0)
    x, w, r = (random_array(rng, shape) for shape in ((1, 3, 40, 50), (3, 3, 3, 3), (1, 3, 40, 50)))
    out = db.asarray(r)
    assert_conv(db.conv2d(x, w, padding=1, residual=out, out=out), x, w, padding=1, residual=r)


@gpu
def test_an_image_of_more_than_2_to_the_31_values(direct_engine):
    image = db.full((33000, 22000, 3), 1, dtype="uint8")
    image[-1, -1], image[0, 0] = 5, 3
    result = db.filter2d(image, np.ones((3, 3)), border="wrap")
    assert result[-2:, -2:, 2].tolist() == [[13, 13], [13, 15]]
    assert result[:2, :2, 0].tolist() == [[15, 11], [11, 11]]
    assert result[32900].numpy().tolist() == [[9] * 3] * 22000


@gpu
def test_one_kernel_serves_every_size_and_border(direct_engine):
    loaded, kernel = backend_for(db.Device("cuda"))._kernels._loaded, db.zeros((3, 3))
    counts = set()
    for size, border in zip(range(2, 900, 71), itertools.cycle(["wrap", "reflect", "replicate"])):
        db.filter2d(db.zeros((size, size + 3, 3), dtype="uint8"), kernel, border=border)
        counts.add(len(loaded))
    assert len(counts) == 1


@gpu
def test_a_filter_loads_no_cudnn():
    code = """
    import pathlib, dnnbind as db
    print(db.filter2d(db.full((4, 4), 1, device="cuda"), [[1, 2]])[0, 0].item())
    print("libcudnn" in pathlib.Path("/proc/self/maps").read_text())
    """
    assert script_output(code).split() == ["3.0", "False"]


@gpu
def test_cudnn_filters_only_floats_with_a_border_of_zeros():
    image, kernel = db.full((8, 9, 3), 1, device="cuda"), np.ones((2, 3), "float32")
    with db.options(engine="cudnn"):
        planned = db.plan(db.filter2d, image, kernel, border="constant")
        assert planned.engine.startswith("cudnn")
        assert planned(image, kernel)[:2, :2, 1].tolist() == [[2, 3], [4, 6]]
        with pytest.raises(db.NotSupportedError, match="border of zeros"):
            db.filter2d(image, kernel)
