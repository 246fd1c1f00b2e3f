"""Bad arguments to a convolution: the same error on every device, and nothing written."""

import dataclasses

import numpy as np
import pytest
import torch

import dnnbind as db

pytestmark = pytest.mark.usefixtures("device")


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": ones(1, 6, 4, 4)}, ValueError, "6 channels.*groups=2"),
        ({"x": ones(1, 9, 4, 4), "groups": 3}, ValueError, "4 filters"),
        ({"x": ones(3, 4, 4)}, ValueError, "4 axes"),
        ({"x": None}, TypeError, "x must be an array.*not None"),
        ({"x": "photo.png"}, TypeError, "str"),
        ({"x": ones(1, 3, 4, 4, dtype="uint8")}, TypeError, "uint8.*float32"),
        ({"x": ones(1, 3, 4, 4, dtype="complex64")}, TypeError, "complex64"),
        ({"x": torch.ones(1, 3, 4, 4, requires_grad=True)}, TypeError, "detach.*integrations"),
        ({"x": db.TensorSpec((1, 3, 4, 4), "float32")}, TypeError, "only plan"),
        ({"w": ones(4, 3, 1, 1, dtype="float64")}, TypeError, "w is float64"),
        ({"w": ones(4, 3, 5, 1)}, ValueError, "padded input"),
        ({"w": ones(4, 3, 0, 1)}, ValueError, "at least one tap"),
        ({"stride": 0}, ValueError, "stride"),
        ({"stride": 1.0}, TypeError, "stride"),
        ({"stride": (1, True)}, TypeError, "stride"),
        ({"stride": (1, 1, 1)}, ValueError, "2 entries"),
        ({"dilation": -1}, ValueError, "dilation"),
        ({"padding": -1}, ValueError, "padding"),
        ({"padding": "full"}, ValueError, "'valid', 'same'"),
        ({"padding": [(0, 0, 0), 0]}, ValueError, "pair"),
        ({"groups": 0}, ValueError, "groups"),
        ({"flip": "no"}, TypeError, "flip"),
        ({"activation": "swish"}, ValueError, "silu"),
        ({"bias": ones(3)}, ValueError, r"\(4,\)"),
        ({"bias": ones(4, dtype="float16")}, TypeError, "bias"),
        ({"residual": ones(1, 4, 1, 1)}, ValueError, "residual"),
        ({"param": db.Conv2dParam(), "padding": 0}, TypeError, "not both"),
        ({"param": ones(4)}, TypeError, "Conv2dParam"),
        ({"stream": "fast"}, TypeError, "stream"),
        ({"out": ones(1, 4, 4, 3)}, ValueError, "shape"),
        ({"out": ones(1, 4, 4, 4, dtype="float64")}, TypeError, "float64"),
        ({"out": ones(1, 4, 4, 4).tolist()}, TypeError, "list"),
        ({"out": np.broadcast_to(ones(1), (1, 4, 4, 4))}, ValueError, "read-only"),
        ({"out": torch.ones(1).expand(1, 4, 4, 4)}, ValueError, "share memory"),
    ],
)
def test_refused(changes, error, words):
    good = {"x": ones(1, 3, 4, 4), "w": ones(4, 3, 1, 1), "out": db.empty((1, 4, 4, 4))}
    db.conv2d(**good, stride=1)  # a cached plan must not let the bad call through
    good["out"].fill(7)
    with pytest.raises(error, match=words):
        db.conv2d(**good | changes)
    assert (good["out"].numpy() == 7).all()


def test_closed_operands_are_refused():
    x, w = db.zeros((1, 1, 2, 2)), db.zeros((1, 1, 1, 1))
    db.conv2d(x, w)
    x.close()
    with pytest.raises(ValueError, match="closed"):
        db.conv2d(x, w)


def test_numpy_integers_and_lists_are_accepted():
    y = db.conv2d(
        ones(1, 1, 4, 4), ones(1, 1, 1, 1), stride=np.array([2, 1]), padding=[np.int8(1), 0]
    )
    assert y.shape == (1, 1, 3, 4)


def test_param_is_frozen_and_checked():
    with pytest.raises(dataclasses.FrozenInstanceError):
        db.Conv2dParam().u = 2
    with pytest.raises(ValueError, match="v must be at least 1"):
        db.Conv2dParam(v=0)
    with pytest.raises(TypeError, match="pad_h"):
        db.Conv2dParam(pad_h=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("stray", ["w", "out"])
def test_devices_must_agree(stray):
    operands = {name: db.zeros((1, 1, 1, 1), device="cuda") for name in ("x", "w", "out")}
    with pytest.raises(ValueError, match=f"{stray} is on cpu"):
        db.conv2d(**operands | {stray: db.zeros((1, 1, 1, 1), device="cpu")})


def test_a_tensor_fixes_the_device():
    out = db.empty((1, 1, 1, 1), device="cpu")
    assert db.plan(db.conv2d, ones(1, 1, 1, 1), ones(1, 1, 1, 1), out=out).engine.startswith("host")
    assert db.conv2d(ones(1, 1, 1, 1), out).device == "cpu"
