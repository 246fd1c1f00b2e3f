"""Prepared plans and the plan cache."""

import numpy as np
import pytest

import dnnbind as db
from dnnbind.bindings import cuda
from tests.helpers.support import assert_conv, awkward_view, random_array, row, script_output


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
        patch.setattr(p._backend, "allocate", None)
        patch.setattr(p._backend, "prepare", None)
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
