"""The choice among a convolution's candidates, by the real cuDNN for a described H100."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import dnnbind as db
from dnnbind._backends.cuda.cudnn import engines
from dnnbind._backends.cuda.ops.conv import split as cutting
from dnnbind._backends.cuda.ops.conv.split import split
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.options import Policy
from dnnbind._core.spec import make_spec, packed_spec
from dnnbind._ops import conv
from dnnbind.bindings.cudnn._engines import Engine
from tests.helpers.cards import T4
from tests.helpers.random_calls import KINDS, random_call
from tests.helpers.support import (
    FLOATS,
    described_h100,
    executable,
    h100_executable,
    needs_cudnn,
    problem_of,
    require_measured_cudnn,
)

pytestmark = needs_cudnn


def spec(shape, dtype="float16", layout="NHWC"):
    return packed_spec(
        shape, as_dtype(dtype), db.Device("cuda"), layout == "NHWC" and len(shape) > 2
    )


def describe(x, w, *, bias=None, residual=None, activation=None, **keywords):
    defaults = {"stride": 1, "padding": 1, "dilation": 1, "groups": 1, "flip": False}
    window = conv.window_fields(None, **defaults | keywords)
    return conv._describe(len(x.shape) - 2, x, w, bias, residual, window, activation)


def explain(x, w, policy=None, **keywords):
    executable = h100_executable(describe(x, w, **keywords), Policy(**policy or {}))
    return "\n".join(executable.explain())


def cudnn_candidates(problem):
    return described_h100().cudnn().candidates(problem, Report())


def first_line(*args, **keywords):
    return explain(*args, **keywords).splitlines()[0]


X, W = (32, 64, 56, 56), (64, 64, 3, 3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(100))
def test_every_random_problem_has_a_plan(seed, kind):
    call, layout = random_call(kind, seed), ("NCHW", "NHWC")[seed % 2]
    specs = {
        name: db.TensorSpec(a.shape, a.dtype, layout if a.ndim > 1 else None)
        for name, a in (call.arrays | {"out": call.start}).items()
    }
    limit = (0, 1 << 30)[seed % 3 > 0]
    policy = Policy(engine="cudnn", workspace_limit=limit, deterministic=seed % 5 == 0)
    problem = problem_of(call.operation, **specs, **call.keywords)
    executable = h100_executable(problem, policy)
    pieces = (
        [problem] if cutting.fits_cudnn(problem, 90) else [p.problem for p in split(problem, 90)]
    )
    busy = (piece.has_multiply_adds for piece in pieces)
    assert executable.engine.startswith("cudnn" if any(busy) else "direct")
    assert executable.workspace_bytes - executable.excess_bytes <= policy.workspace_limit


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_packed_layer_runs_as_it_is(dtype, layout):
    line = first_line(spec(X, dtype, layout), spec(W, dtype, layout))
    assert line.endswith(layout)
    assert "then" not in line


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_packed_layers_gradients_run_as_they_are(dtype, layout):
    x, w = (db.TensorSpec(shape, dtype, layout) for shape in (X, W))
    for gradient, *arguments in (
        (db.conv_backward_data, x, w, X),
        (db.conv_backward_filter, x, x, W),
    ):
        executable = h100_executable(problem_of(gradient, *arguments, padding=1), Policy())
        if dtype == "float64":  # which is faster in NCHW
            assert executable.engine.endswith("NCHW") or not described_h100().cudnn().is_measured
            continue
        assert executable.explain()[0] == f"route: {executable.engine}"
        assert executable.engine.endswith(layout)


@pytest.mark.parametrize("residual", [None, spec(X)])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_bias_residual_and_relu_are_fused(activation, residual):
    line = first_line(spec(X), spec(W), bias=spec((64,)), residual=residual, activation=activation)
    assert line.endswith("fused")
    assert "engine 0," not in line


def test_a_small_layer_with_long_sums_gets_a_cluster_engine():
    require_measured_cudnn()
    problem = describe(spec((1, 128, 28, 28)), spec((128, 128, 3, 3)))
    assert next(cudnn_candidates(problem)).engine.uses_clusters


@pytest.mark.parametrize("policy", [{}, {"tf32": True}, {"deterministic": True}])
def test_a_large_float32_wgrad_gets_what_the_options_allow(policy):
    require_measured_cudnn()
    x, dy = (db.TensorSpec((32, n, 56, 56), "float32") for n in (64, 256))
    problem, policy = problem_of(db.conv_backward_filter, x, dy, (256, 64, 1, 1)), Policy(**policy)
    candidates = cudnn_candidates(problem)
    notes = next(c.engine.notes for c in candidates if not engines._objection(c, policy))
    assert (engines.Note.TENSOR_CORE in notes) == policy.tf32
    assert (engines.Note.NONDETERMINISTIC in notes) == (vars(policy) == vars(Policy()))


@pytest.mark.parametrize(("batch", "tile"), [(1, 12), (8, 4), (16, 4), (48, 4)])
@pytest.mark.parametrize("tf32", [False, True])
def test_a_float32_layers_tile_fits_its_result(tf32, batch, tile):
    require_measured_cudnn()
    problem = describe(spec((batch, 256, 56, 56), "float32"), spec((256, 256, 3, 3), "float32"))
    candidates = cudnn_candidates(problem)
    first = next(c.engine for c in candidates if not engines._objection(c, Policy(tf32=tf32)))
    assert (engines.Note.TENSOR_CORE in first.notes) == tf32
    assert tf32 or first.tiling == (tile, 0)


def test_a_bare_relu_is_fused_with_a_zero_bias():
    line = first_line(spec(X), spec(W), activation="relu")
    assert "zero bias" in line
    assert line.endswith("fused")


def test_other_activations_and_depthwise_layers_get_an_epilogue():
    fused = {"groups": 64, "bias": spec((64,)), "activation": "relu"}
    depthwise = first_line(spec(X), spec((64, 1, 3, 3)), {"engine": "cudnn"}, **fused)
    for line in (depthwise, first_line(spec(X), spec(W), activation="gelu")):
        assert line.endswith("epilogue kernel")
        assert "engine 0," not in line


def test_float32_refuses_tensor_cores_unless_allowed():
    x, w = spec(X, "float32"), spec(W, "float32")
    assert "computes in TF32" in explain(x, w)
    assert "tf32=True" in explain(x, w)
    assert "TF32" not in explain(x, w, {"tf32": True})


def test_the_workspace_limit_refuses_engines():
    x, w = spec(X, layout="NCHW"), spec(W, layout="NCHW")
    assert h100_executable(describe(x, w), Policy()).workspace_bytes > 1 << 20
    assert (
        h100_executable(describe(x, w), Policy(workspace_limit=1 << 20)).workspace_bytes <= 1 << 20
    )
    assert "larger workspace_limit" in explain(x, w, {"workspace_limit": 1 << 20})


def test_what_cudnn_cannot_take_is_repacked():
    x, w = spec(X), spec(W)
    misaligned = make_spec(X, x.strides, x.dtype, x.device, 2)
    backwards = make_spec(X, tuple(-s for s in x.strides), x.dtype, x.device)
    assert "repack x" in first_line(misaligned, w)
    assert "repack x" in first_line(backwards, w)
    assert "repack w" in first_line(x, spec(W, layout="NCHW"))


@pytest.mark.parametrize(("padding", "padded"), [([1, (0, 2)], True), ([(1, 0), 1], False)])
def test_wgrad_hides_asymmetric_padding_from_cudnn(padding, padded):
    x, dy = (db.TensorSpec((2, 8, n, n), "float32") for n in (8, 4))
    problem = problem_of(db.conv_backward_filter, x, dy, (8, 8, 3, 3), stride=2, padding=padding)
    assert h100_executable(problem, Policy()).engine.endswith("padded") == padded


def test_an_inverse_stft_in_float16_gets_no_fallback_engine():
    require_measured_cudnn()
    dy, w = (db.TensorSpec(shape, "float16") for shape in ((16, 1026, 29), (1026, 1, 1024)))
    assert "widened" in h100_executable(problem_of(db.conv_transpose, dy, w, stride=256)).engine


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_3d_wgrad_may_add_atomically(dtype):
    require_measured_cudnn()
    shapes = (16, 3, 8, 224, 224), (16, 96, 8, 28, 28)
    x, dy = (db.TensorSpec(shape, dtype) for shape in shapes)
    problem = problem_of(db.conv_backward_filter, x, dy, (96, 3, 1, 8, 8), stride=(1, 8, 8))
    assert "engine 20," in h100_executable(problem).engine
    assert "engine 20," not in h100_executable(problem, Policy(deterministic=True)).engine


def test_a_crop_is_read_in_place():
    crop, _ = spec(X).part((32, 64, 40, 40), 0)
    assert first_line(crop, spec(W)).endswith("NHWC pitched")


def test_explain_says_what_would_be_faster():
    assert "layout='NHWC'" in explain(spec(X, layout="NCHW"), spec(W, layout="NCHW"))
    assert "multiples of 8" in explain(spec((1, 3, 64, 64)), spec((8, 3, 3, 3)))
    assert "faster" not in explain(spec(X), spec(W))
    assert "autotune=True" in explain(spec(X, "float32"), spec(W, "float32"))
    assert "only 'relu'" in explain(spec(X), spec(W), activation="gelu")
    image, laplacian = spec((1, 3, 999, 999)), spec((3, 3, 3, 3))
    assert "faster" not in explain(image, laplacian)
    assert "faster: engine='auto'" in explain(image, laplacian, {"engine": "cudnn"})
    stepped = make_spec(image.shape, tuple(2 * s for s in image.strides), image.dtype, image.device)
    assert "clone()" in explain(stepped, laplacian)
    assert "multiple" in explain(spec((8, 30, 99, 99)), spec((30, 1, 3, 3)), groups=30)
    blur = problem_of(db.filter2d, db.TensorSpec((9, 9), "uint8"), np.ones((15, 11)))
    assert "if the kernel is separable" in h100_executable(blur, Policy()).explain()[0]


@pytest.mark.parametrize(
    ("x", "w", "dtype", "engine"),
    [
        ((1, 3, 1080, 1920), (3, 3, 3, 3), "float32", "direct"),
        ((1, 3, 40000, 40000), (3, 3, 5, 5), "float16", "direct"),
        ((8, 96, 28, 28), (96, 1, 5, 5), "bfloat16", "direct"),
        ((8, 128, 28, 28), (128, 8, 3, 3), "float32", "direct"),
        ((8, 128, 28, 28), (128, 8, 3, 3), "float16", "cudnn"),  # tensor cores are busy
        ((1, 3, 20, 20), (3, 3, 3, 3), "float32", "cudnn"),  # too small to compile for
        ((1, 128, 14, 14), (4, 128, 7, 7), "float32", "cudnn"),  # too few threads
        (X, W, "float32", "cudnn"),
    ],
)
def test_auto_takes_the_direct_kernel_only_where_it_wins(x, w, dtype, engine):
    require_measured_cudnn()
    lines = explain(spec(x, dtype), spec(w, dtype), groups=x[1] // w[1])
    assert lines.startswith(f"route: {engine}")
    assert "split" not in lines


def test_a_forced_engine_says_why_it_cannot():
    with pytest.raises(db.NotSupportedError, match=r"use 'auto'\n.*at most 16 channels"):
        explain(spec(X), spec(W), {"engine": "direct"})


def test_the_direct_kernel_spares_a_copy_that_is_over_the_limit():
    x = spec((1, 4, 20, 20))
    misaligned = make_spec(x.shape, x.strides, x.dtype, x.device, 2)
    assert "cudnn" in first_line(misaligned, spec((4, 4, 3, 3)))
    lines = explain(misaligned, spec((4, 4, 3, 3)), {"workspace_limit": 0})
    assert lines.startswith("route: direct")
    assert "larger workspace_limit" in lines


def test_the_direct_kernel_takes_a_window_that_is_too_large_for_cudnn():
    x, w = spec((1, 1, 8, 8), "float32"), spec((1, 1, 3, 3), "float32")
    assert "direct" in first_line(x, w, dilation=20000, padding=20000)


@pytest.mark.parametrize("engine", ["auto", "cudnn", "direct"])
def test_an_empty_gradient_has_a_plan(engine):
    dy, w = (db.TensorSpec(shape, "float32") for shape in ((1, 2, 2, 6), (2, 2, 1, 1)))
    problem = problem_of(db.conv_backward_data, dy, w, (1, 2, 0, 4), padding=1)
    assert "nothing" in h100_executable(problem, Policy(engine=engine)).engine


@pytest.mark.parametrize("batch", [1, 5])
def test_huge_tensors_are_split(batch):
    problem = describe(spec((batch, 8, 32768, 8193)), spec((8, 8, 3, 3)))
    pieces = [piece.problem for piece in split(problem, 90)]
    assert sum(piece.result.size for piece in pieces) == problem.result.size
    assert max(piece.x.nbytes for piece in pieces) < 2**31
    # Where the padding is written out, smaller pieces keep that within the workspace.
    (count,) = re.findall(r"(\d+) pieces", explain(problem.x, problem.w, {"engine": "cudnn"}))
    assert int(count) >= len(pieces)
    assert int(count) == len(pieces) or not described_h100().cudnn().is_measured


@pytest.mark.parametrize("gradient", [db.conv_backward_filter, db.conv_backward_data])
@pytest.mark.parametrize(("shape", "limit"), [((1, 8, 8192, 8192), 1 << 30), (X, 1 << 30), (X, 99)])
def test_a_problem_is_split_only_if_its_first_choice_then_fits(shape, limit, gradient):
    x, w = (db.TensorSpec(s, "float16") for s in (shape, (shape[1], shape[1], 3, 3)))
    arguments = (x, x, w.shape) if gradient is db.conv_backward_filter else (x, w, shape)
    problem = problem_of(gradient, *arguments, padding=1)
    whole, limited = (
        h100_executable(problem, Policy(engine="cudnn", workspace_limit=n)) for n in (2**40, limit)
    )
    is_split = any(line.startswith("split") for line in limited.explain())
    assert is_split == (whole.workspace_bytes > limit and shape != X)
    assert limited.workspace_bytes <= limit
    assert not (is_split and "engine 0," in limited.engine)


def test_bfloat16_is_split_for_its_float32_copies():
    problem = describe(spec((3, 32, 2048, 2048), "bfloat16"), spec((64, 32, 3, 3), "bfloat16"))
    assert not any(line.startswith("split") for line in h100_executable(problem).explain())
    assert any(line.startswith("split") for line in executable(T4, problem).explain())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(60))
def test_pieces_cover_the_result_once(seed, kind, monkeypatch):
    call = random_call(kind, seed)
    problem = problem_of(call.operation, **call.arrays, out=call.start, **call.keywords)
    monkeypatch.setattr(cutting, "LARGEST_TENSOR", max(problem.x.nbytes // 3, 8 * problem.w.nbytes))
    name = "x" if kind in ("data", "transpose") else "y"
    whole, slot = problem.operands[name], list(problem.operands).index(name)
    counts = np.zeros(whole.size, "int64")
    for part, offsets in split(problem, 90):
        spec = part.operands[name]
        start = counts[offsets[slot] // spec.dtype.itemsize :]
        as_strided(start, spec.shape, np.multiply(spec.strides, 8))[...] += 1
        expected = part.geometry.output_shape(part.x.shape, part.w.shape)
        assert part.y.shape == expected or not part.has_multiply_adds
    assert set(counts) == {1}


def test_no_engine_lists_the_refusals(monkeypatch):
    monkeypatch.setattr(Engine, "build", db.check_cudnn(lambda engine: 3002))
    with pytest.raises(
        db.NotSupportedError, match="declined with CUDNN_STATUS_NOT_SUPPORTED_SHAPE"
    ):
        explain(spec(X), spec(W))


def test_a_broken_library_is_not_taken_for_a_refusal(monkeypatch):
    monkeypatch.setattr(Engine, "build", db.check_cudnn(lambda engine: 1002))
    with pytest.raises(db.CudnnError, match="Keep one complete cuDNN"):
        explain(spec(X), spec(W))
