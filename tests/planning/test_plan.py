"""Prepared plans and the plan cache."""

import numpy as np
import pytest

import dnnbind as db
from dnnbind._ops.plan import is_operation
from dnnbind.bindings import cuda
from tests.helpers.support import (
    assert_conv,
    assert_same,
    awkward_view,
    random_array,
    row,
    script_output,
)

# Each operation's arguments. A list stands for a float32 array of that shape.
IMAGE, FILTERS, MATRIX = [2, 4, 6, 6], [4, 4, 3, 3], [5, 4]
UNARY = (
    "abs negative sign sqrt rsqrt reciprocal exp log erf sin cos floor ceil isnan logical_not "
    "tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh expm1 log1p trunc"
)
BINARY = (
    "floor_divide remainder fmod maximum minimum equal not_equal less "
    "less_equal greater greater_equal logical_and logical_or"
)
SMOOTHING = "gaussian_filter gaussian_filter1d gaussian_laplace uniform_filter uniform_filter1d"
CALLS = {
    db.activation: (MATRIX, "gelu"),
    db.activation_backward: (MATRIX, MATRIX, "tanh"),
    db.adaptive_avg_pool: (IMAGE, 4),
    db.adaptive_avg_pool_backward: ([2, 4, 4, 4], tuple(IMAGE)),
    db.add: (MATRIX, [4]),
    db.batch_norm_training: (IMAGE, {"scale": [4], "eps": 0.5}),
    db.batch_norm_training_backward: (IMAGE, IMAGE, {"scale": [4], "bias": [4]}),
    db.grid_sample: (IMAGE, [2, 3, 5, 2], {"padding_mode": "border"}),
    db.group_norm: (IMAGE, 2, {"bias": [4], "activation": "silu"}),
    db.group_norm_backward: (IMAGE, IMAGE, 2, {"scale": [4], "bias": [4]}),
    db.layer_norm: (MATRIX, {"bias": [4]}),
    db.layer_norm_backward: (MATRIX, MATRIX, {"bias": [4]}),
    db.linear: (MATRIX, [3, 4], {"residual": [5, 3], "activation": "gelu"}),
    db.lstm: ([3, 2, 5], [1, 16, 5], [1, 16, 4], {"c": [1, 2, 4], "clip": 2.0}),
    db.gru: ([3, 2, 5], [1, 12, 5], [1, 12, 4], {"recurrent_bias": [1, 12], "reset_after": False}),
    db.rnn: ([3, 2, 5], [2, 4, 5], [2, 4, 4], {"h": [2, 2, 4], "direction": "bidirectional"}),
    db.resize: (IMAGE, 9, {"mode": "cubic"}),
    db.resize_backward: ([2, 4, 4, 4], tuple(IMAGE)),
    db.rms_norm: (MATRIX, {"scale": [4]}),
    db.rms_norm_backward: (MATRIX, MATRIX, {"scale": [4]}),
    db.attention: (IMAGE, IMAGE, IMAGE, {"mask": [6], "return_stats": True}),
    db.attention_backward: (*[IMAGE] * 5, [2, 4, 6, 1], {"causal": True}),
    db.avg_pool: (IMAGE, 2),
    db.avg_pool_backward: ([2, 4, 3, 3], tuple(IMAGE), 2),
    db.batch_norm: (IMAGE, {"mean": [4], "var": [4], "bias": [4], "eps": 0.5}),
    db.boxes.decode: (MATRIX, MATRIX, {"input_size": (2, 2), "image_size": (9, 9)}),
    db.boxes.iou: (MATRIX, MATRIX),
    db.boxes.nms: (MATRIX, [5], 0.3),
    db.conv1d: (IMAGE[:3], FILTERS[:3]),
    db.conv2d: (IMAGE, FILTERS, {"bias": [4], "residual": IMAGE, "padding": 1}),
    db.conv3d: ([*IMAGE, 3], [*FILTERS, 3]),
    db.conv_backward_data: ([2, 4, 4, 4], FILTERS, tuple(IMAGE)),
    db.conv_backward_filter: (IMAGE, [2, 4, 4, 4], tuple(FILTERS)),
    db.conv_transpose: (IMAGE, FILTERS, {"stride": 2}),
    db.divide: (3.0, MATRIX),
    db.dropout: (MATRIX, 0.5, {"seed": 7}),
    db.filter2d: (MATRIX, [3, 3]),
    db.gemv: (MATRIX, [4], {"alpha": 0.5}),
    db.matmul: (MATRIX, [4, 3], {"bias": [3], "alpha": 2}),
    db.max_argmax: (MATRIX, 1),
    db.max_pool: (IMAGE, 2),
    db.max_pool_backward: ([2, 4, 3, 3], IMAGE, 2),
    db.mean: (IMAGE, (0, 2)),
    db.multiply: (MATRIX, 1.5),
    db.power: (MATRIX, 2.5),
    db.softmax: (MATRIX,),
    db.softmax_backward: (MATRIX, MATRIX),
    db.sort: (MATRIX,),
    db.split: (MATRIX, {"sizes": (2, 3)}),
    db.subtract: (MATRIX, MATRIX),
    db.sum: (MATRIX,),
    db.tile: (MATRIX, 2),
    db.clip: (MATRIX, 0.25, [4]),
    db.round: (MATRIX, 1),
    db.where: (MATRIX, [4], 0.5),
    **{getattr(db, name): (MATRIX,) for name in UNARY.split()},
    **{getattr(db, name): (MATRIX, 0.5) for name in BINARY.split()},
    db.argmax: (MATRIX,),
    db.broadcast_to: ([4], (5, 4)),
    db.cumsum: (MATRIX, 0),
    db.max: (IMAGE, (0, 2)),
    db.min: (MATRIX,),
    db.nonzero: (MATRIX,),
    **dict.fromkeys((db.ndimage.correlate, db.ndimage.convolve), (MATRIX, [3, 2])),
    **dict.fromkeys((db.ndimage.correlate1d, db.ndimage.convolve1d), (IMAGE, [3], 1)),
    **{getattr(db.ndimage, name): (MATRIX, 2) for name in SMOOTHING.split()},
    **dict.fromkeys((db.ndimage.sobel, db.ndimage.prewitt, db.ndimage.laplace), (MATRIX,)),
    db.pad: (MATRIX, 1, {"value": 2.5}),
    db.prod: (MATRIX, 1),
    db.random_normal: ((5, 4), {"seed": 7}),
    db.random_uniform: (3, {"seed": 7, "dtype": "float16"}),
    db.topk: (MATRIX, 2),
    db.var: (MATRIX, 1, {"ddof": 1}),
}


@pytest.fixture
def layer(device):
    rng = np.random.default_rng(0)
    return [random_array(rng, shape, "float16") for shape in ((2, 3, 9, 9), (8, 3, 3, 3), (8,))]


def test_a_plan_runs_and_describes_itself(layer, device):
    x, w, b = map(db.asarray, layer)
    p = db.plan(db.conv2d, x, w, padding=1, bias=b, activation="relu")
    assert p is db.plan(db.conv2d, x, w, padding=1, bias=b, activation="relu")
    assert p.out_shape == (2, 8, 9, 9)
    assert p.engine.startswith("host" if device == "cpu" else "cudnn")
    assert p.engine in p.explain()
    assert_conv(p(x, w, bias=b), *layer[:2], padding=1, bias=layer[2], activation="relu")


@pytest.mark.parametrize("operation", CALLS, ids=lambda operation: operation.__name__)
def test_a_plan_of_any_operation_gives_what_the_call_does(operation, device):
    rng, given = np.random.default_rng(0), dict(enumerate(CALLS[operation]))
    if isinstance(CALLS[operation][-1], dict):
        given |= given.popitem()[1]
    shapes = {key: shape for key, shape in given.items() if isinstance(shape, list)}
    specs = {key: db.TensorSpec(shape, "float32") for key, shape in shapes.items()}
    arrays = {key: db.asarray(rng.random(shape, "float32")) for key, shape in shapes.items()}

    def call(function, arguments, *first):
        named = {key: value for key, value in arguments.items() if isinstance(key, str)}
        result = function(*first, *(v for k, v in arguments.items() if k not in named), **named)
        return result if isinstance(result, tuple | list | db.Plan) else [result]

    plan = call(db.plan, given | specs, operation)
    assert plan.engine in plan.explain()
    for planned, plain in zip(call(plan, arrays), call(operation, given | arrays), strict=True):
        if (planned is None, plain is None) != (True, True):
            assert_same(planned, plain)


def test_plans_of_a_sequence_and_of_indices(device):
    a, b, picks = db.asarray([1.0, 2.0]), db.asarray([3.0]), db.asarray([1, 1, 0])
    assert db.plan(db.concat, [a, b])([a, b]).tolist() == [1, 2, 3]
    assert db.plan(db.take_along_axis, a, picks)(a, picks).tolist() == [2, 2, 1]
    assert db.plan(db.index_add, a, picks, b)(a, picks, b).tolist() == [4, 8]
    assert db.plan(db.scatter, a, picks, b)(a, picks, b).tolist() == [3, 3]
    take = db.plan(db.take, a, picks)
    assert take(a, picks).tolist() == [2, 2, 1]
    with pytest.raises(IndexError):
        take(a, db.asarray([1, 2, 0]))


WITH_INDICES = (
    db.take,
    db.take_along_axis,
    db.index_add,
    db.scatter,
    db.cross_entropy,
    db.cross_entropy_backward,
)


def test_no_operation_is_left_untested():
    names = (each for module in (db, db.boxes, db.ndimage) for each in vars(module).values())
    public = set(filter(is_operation, names))
    assert public == {*CALLS, db.concat, *WITH_INDICES}


def test_plans_that_differ_in_a_number_keep_their_own(device):
    x = db.full(2, 3)
    double, triple = (db.plan(db.multiply, x, factor) for factor in (2, 3))
    assert [double(x).tolist(), triple(x).tolist()] == [[6, 6], [9, 9]]


@pytest.mark.parametrize("kind", ["NHWC", "misaligned"])
def test_specs_stand_for_arrays_of_any_alignment(layer, kind):
    x, w, _ = layer
    p = db.plan(
        db.conv2d, db.TensorSpec(x.shape, "float16", "NHWC"), db.TensorSpec(w.shape, "float16")
    )
    skip = int(kind == "misaligned")
    placed = db.Tensor.from_nhwc(
        db.empty(x.size + skip, dtype="float16")[skip:].reshape(2, 9, 9, 3)
    )
    assert_conv(p(placed.fill(x), w), x, w)


@pytest.mark.parametrize("planned", [None, "NCHW", "stepped"])
@pytest.mark.parametrize("given", [None, "NCHW", "NHWC", "stepped"])
def test_out_need_not_be_the_planned_one(layer, planned, given):
    x, w, _ = layer

    def out(kind):
        return kind and awkward_view(
            np.random.default_rng(0), np.zeros((2, 8, 7, 7), x.dtype), kind
        )

    assert_conv(db.plan(db.conv2d, x, w, out=out(planned))(x, w, out=out(given)), x, w)


def test_other_operands_are_refused(layer):
    x, w, b = map(db.asarray, layer)
    p = db.plan(db.conv2d, x, w)
    for other in (x[:1], x.to(layout="NHWC"), x.to(dtype="float32")):
        with pytest.raises(ValueError, match="planned as"):
            p(other, w)
    with pytest.raises(ValueError, match="takes x, w"):
        p(x, w, bias=b)
    with pytest.raises(TypeError, match="conv2d"):
        db.plan(*layer)


def test_options_are_frozen(layer, device):
    x, w, _ = layer
    p = db.plan(db.conv2d, x, w)
    with db.options(device="cpu", engine="direct"):
        y = p(x, w)
    assert y.device == device
    assert_conv(y, x, w)


def test_with_out_and_workspace_nothing_is_allocated(layer, monkeypatch):
    x, w = db.asarray(layer[0])[..., ::-1], db.asarray(layer[1])
    p = db.plan(db.conv2d, x, w)
    y, workspace = (
        db.empty(p.out_shape, dtype="float16"),
        db.empty(p.workspace_bytes, dtype="uint8"),
    )
    with monkeypatch.context() as patch:
        patch.setattr(p._bound.backend, "allocate", None)
        patch.setattr(p._bound.backend, "prepare", None)
        assert p(x, w, out=y, workspace=workspace, stream=db.Stream()) is y
    assert_conv(y, layer[0][..., ::-1], layer[1])


@pytest.mark.gpu
def test_workspace_is_checked():
    x, w = db.asarray(row(range(200)), device="cuda"), db.asarray(row([1, 10]), device="cuda")
    p = db.plan(db.conv2d, x := x[..., ::-1], w)
    assert p(x, w, workspace=cuda.malloc(p.workspace_bytes)).numpy()[0, 0, 0, -1] == 1
    with pytest.raises(ValueError, match="bytes or more"):
        p(x, w, workspace=db.empty(p.workspace_bytes - 1, dtype="uint8", device="cuda"))
    with pytest.raises(ValueError, match="must be on cuda"):
        p(x, w, workspace=np.empty(p.workspace_bytes, "uint8"))
    room = db.empty(p.workspace_bytes, device="cuda")
    with pytest.raises(ValueError, match="overlaps"):
        p(x, w, workspace=room, out=room[:199].reshape(p.out_shape))


def test_the_cache_is_bounded(device):
    code = """
        import gc, threading
        import dnnbind as db

        def work(first):
            for width in range(first, first + 10):
                y = db.conv2d(db.full((1, 1, 1, width), 1), [[[[1, 10]]]])
                right.append(y.tolist() == [[[[11] * (width - 1)]]])

        right = []
        threads = [threading.Thread(target=work, args=(first,)) for first in range(3, 203, 10)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(sum(right), sum(isinstance(each, db.Plan) for each in gc.get_objects()))
    """
    assert script_output(code, DNNBIND_PLAN_CACHE_SIZE="8", DNNBIND_DEVICE=device) == "200 8"


@pytest.mark.parametrize("limit", [1 << 30, 0])
def test_launch_takes_bare_addresses(limit, device):
    rng, stream = np.random.default_rng(0), db.Stream()
    dy, x = (db.asarray(rng.standard_normal((2, 8, 6, 6), "float32")) for _ in range(2))
    bias = db.zeros(8)
    expected = db.group_norm_backward(dy, x, 2, bias=bias)
    with db.options(workspace_limit=limit):
        plan = db.plan(db.group_norm_backward, dy, x, 2, bias=bias, stream=stream)
    results, workspace = (
        (db.empty(x.shape), db.empty(8)),
        db.empty(plan.workspace_bytes, dtype="uint8"),
    )
    pointers = [each.ptr for each in (dy, x, bias, *results, workspace) if each.size]
    db.synchronize()
    plan.launch(*pointers)
    stream.synchronize()
    assert [each.tolist() for each in results] == [expected[0].tolist(), expected[2].tolist()]
    with pytest.raises(TypeError, match="addresses, not 1"):
        plan.launch(x.ptr)
    with pytest.raises(db.NotSupportedError, match="bare addresses"):
        db.capture(lambda: plan.launch(*pointers))


def test_launch_refuses_a_plan_that_waits(device):
    with pytest.raises(ValueError, match="waits"):
        db.plan(db.take, db.zeros(3), db.asarray([0])).launch(0, 0, 0)
