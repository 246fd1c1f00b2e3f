"""`integrations.torch.conv2d`, against PyTorch's own convolution, on every device."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dnnbind as db
from dnnbind.integrations import torch as ours
from dnnbind.integrations.torch._memory import CPU, current_place
from tests.helpers.support import hold_up, script_output
from tests.pytorch.checks import FORMATS, assert_like_eager, assert_near, leaves, training_losses

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def network(conv, device):
    torch.manual_seed(1)
    return nn.Sequential(
        conv(3, 16, 3, padding=1),
        nn.ReLU(inplace=True),
        conv(16, 16, 3, stride=2, groups=4, bias=False),
        nn.Tanh(),
        conv(16, 8, 2, padding="same", dilation=2, padding_mode="reflect"),
        nn.Flatten(),
        nn.Linear(200, 4),
    ).to(device)


def losses(model, device, autocast=None):
    torch.manual_seed(2)
    x, labels = torch.randn(16, 3, 12, 12, device=device), torch.arange(16, device=device) % 4
    return training_losses(model, x, labels, 0.2, 12, autocast)


WINDOWS = [
    {},
    {"stride": 2, "padding": (1, 2)},
    {"stride": (1, 3), "dilation": [2], "groups": 2},
    {"padding": "same", "dilation": (1, 3)},
    {"padding": "valid", "groups": 4},
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_gradcheck(window, device):
    inputs = leaves(device, (2, 4, 5, 4), (4, 4 // window.get("groups", 1), 3, 2), (4,))

    def conv(*tensors):
        return ours.conv2d(*tensors, **window)

    with db.options(deterministic=True):
        assert torch.autograd.gradcheck(conv, inputs)
        assert torch.autograd.gradgradcheck(conv, inputs, fast_mode=True)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("x_format", FORMATS)
@pytest.mark.parametrize("w_format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_results_and_gradients_are_pytorchs(dtype, w_format, x_format, window, device):
    shapes = (2, 8, 9, 10), (16, 8 // window.get("groups", 1), 3, 2), (16,)
    x, w, bias = tensors = leaves(device, *shapes, dtype=dtype)
    y = ours.conv2d(x.to(memory_format=x_format), w.to(memory_format=w_format), bias, **window)
    exact = functional.conv2d(*(t.double() for t in tensors), **window)
    last = torch.channels_last in (x_format, w_format)
    assert (y.dtype, y.is_contiguous(memory_format=FORMATS[last])) == (dtype, True)
    assert_near(y, exact)
    dy = torch.randn_like(y)
    gradients = (torch.autograd.grad(result, tensors, dy) for result in (y, exact))
    for actual, expected in zip(*gradients, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("trained", range(3))
def test_only_what_is_trained_gets_a_gradient(trained, device):
    tensors = [t.detach() for t in leaves(device, (2, 5, 5), (3, 2, 3, 3), (3,))]
    leaf = tensors[trained].requires_grad_()
    results = (conv(*tensors).sum() for conv in (ours.conv2d, functional.conv2d))
    assert_near(*(torch.autograd.grad(result, leaf)[0] for result in results))


@pytest.mark.parametrize("x_format", FORMATS)
@pytest.mark.parametrize("w_format", FORMATS)
@pytest.mark.parametrize("taps", [1, 3])
def test_one_channel_keeps_its_format(taps, w_format, x_format, device):
    x = torch.empty((2, 1, 5, 5), device=device, memory_format=x_format).normal_()
    w = torch.empty((4, 1, taps, taps), device=device, memory_format=w_format).normal_()
    last = x_format == torch.channels_last or (w_format == torch.channels_last and taps > 1)
    assert ours.conv2d(x, w).is_contiguous(memory_format=FORMATS[last])


def test_an_empty_batch(device):
    x, w = leaves(device, (0, 2, 4, 4), (3, 2, 3, 3))
    y = ours.conv2d(x, w)
    y.sum().backward()
    assert (y.shape, x.grad.shape, w.grad.count_nonzero()) == ((0, 3, 2, 2), x.shape, 0)


@pytest.mark.parametrize(
    ("autocast", "compiled"),
    [
        (None, False),
        (torch.float16, False),
        (torch.bfloat16, False),
        (None, True),
        (torch.bfloat16, True),
    ],
)
def test_a_network_trains_to_the_same_losses(autocast, compiled, device):
    # Inductor's C++ for the CPU takes a minute to build, and is none of dnnbind's concern.
    compiler = "aot_eager" if device == "cpu" else "inductor"
    expected = losses(network(nn.Conv2d, device), device, autocast)
    model = network(ours.Conv2d, device)
    model = torch.compile(model, fullgraph=True, backend=compiler) if compiled else model
    actual = losses(model, device, autocast)
    assert expected[-1] < 0.7 * expected[0]
    np.testing.assert_allclose(actual, expected, atol=0.03 if autocast else 1e-4)


@pytest.mark.parametrize("layout", FORMATS)
def test_compiled_code_takes_any_size(layout, device):
    conv = torch.compile(ours.conv2d, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (6, 9, 14):
        x, w = leaves(device, (size - 3, 2, size, size + 1), (3, 2, 3, 3))
        x = x.to(memory_format=layout)
        results = [each(x, w, None, 2, 1) for each in (conv, functional.conv2d)]
        assert_near(*results)
        assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results))


def test_autocast_chooses_the_dtype(device):
    x, w = leaves(device, (1, 2, 4, 4), (3, 2, 3, 3), dtype=torch.float32)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert ours.conv2d(x, w.half()).dtype == torch.bfloat16
        assert ours.conv2d(x.double(), w.double()).dtype == torch.float64


@pytest.mark.parametrize(
    "wrap",
    [
        lambda conv: conv,
        functools.partial(torch.compile, backend="aot_eager"),
        lambda conv: functools.partial(checkpoint, conv, use_reentrant=False),
    ],
)
def test_backward_reuses_the_options_of_forward(wrap, device, monkeypatch):
    seen, plan = [], db.plan

    def spy(operation, *args, **keywords):
        if operation is db.conv_backward_filter:
            seen.append((db.get_options()["tf32"], db.get_options()["deterministic"]))
        return plan(operation, *args, **keywords)

    monkeypatch.setattr(db, "plan", spy)
    monkeypatch.setattr(ours._convolution._WGRAD, "_launches", {})
    conv = wrap(ours.conv2d)
    x, w = leaves(device, (1, 2, 4, 4), (3, 2, 3, 3), dtype=torch.float32)
    with db.options(tf32=True):
        first = conv(x, w)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        second = conv(x, w)
    first.sum().backward()
    with db.options(tf32=True):
        second.sum().backward()
    assert seen == [(True, False), (False, True)]


def test_tensors_stay_on_their_own_device(device):
    x, w = leaves("cpu", (1, 2, 4, 4), (3, 2, 3, 3))
    with db.options(stream=db.Stream()):
        assert_near(ours.conv2d(x, w), functional.conv2d(x, w))
    assert ours.conv2d(x.to("meta"), w.to("meta")).shape == (1, 3, 2, 2)


def test_the_module_is_a_conv2d(device):
    theirs, layer = (conv(2, 4, 3, device=device) for conv in (nn.Conv2d, ours.Conv2d))
    layer.load_state_dict(theirs.state_dict())
    x = torch.randn(1, 2, 5, 5, device=device)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, nn.Conv2d)
        assert_near(each(x), theirs(x))
    with torch.inference_mode():
        assert_near(layer(x), theirs(x))


@pytest.mark.parametrize(
    ("x", "w", "keywords", "error", "message"),
    [
        ((4, 4), (3, 2, 3, 3), {}, ValueError, r"\(C, H, W\)"),
        ((1, 6, 4, 4), (4, 3, 1, 1), {}, ValueError, "groups=2"),
        ((1, 2, 2, 2), (3, 2, 3, 3), {}, ValueError, "spans more"),
        ((1, 2, 4, 4), (3, 2, 3, 3), {"padding": None}, TypeError, "padding"),
        ((1, 2, 4, 4), (3, 2, 3, 3), {"groups": 1.0}, TypeError, "groups"),
        ((1, 2, 4, 4), (3, 2, 3, 3), {"stride": 0}, ValueError, "stride"),
        ((1, 2, 4, 4), (3, 2, 3, 3), {"padding": "same", "stride": 2}, ValueError, "stride 1"),
        ((1, 2, 4, 4), (3, 2, 3, 3), {"bias": torch.ones(2)}, ValueError, "bias"),
        ((1, 2, 4, 4), (3, 2, 3, 3), {"bias": torch.ones(3, device="meta")}, ValueError, "meta"),
        ((1, 2, 4, 4), (3, 2, 3, 3), {"bias": torch.ones(3).double()}, TypeError, "dtype"),
    ],
)
def test_bad_arguments(x, w, keywords, error, message):
    with pytest.raises(error, match=message):
        ours.conv2d(torch.ones(x), torch.ones(w), **keywords)


@pytest.mark.parametrize("name", ["input", "weight", "bias"])
def test_other_arrays_are_refused(name):
    operands = {"input": torch.ones(1, 1, 2, 2), "weight": torch.ones(1, 1, 1, 1)}
    with pytest.raises(TypeError, match=f"{name} must be a torch.Tensor"):
        ours.conv2d(**operands | {name: db.zeros(1, device="cpu")})


def test_dnnbinds_own_capture_is_refused(device):
    x, w = leaves(device, (1, 2, 4, 4), (3, 2, 3, 3))
    with pytest.raises(db.NotSupportedError, match=r"torch\.cuda\.graph"):
        db.capture(lambda: ours.conv2d(x, w))


def test_forward_mode_and_transforms_are_pytorchs(device):
    x, w = (t.detach() for t in leaves(device, (2, 2, 4, 4), (3, 2, 3, 3)))

    def results(conv):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(conv(forward_ad.make_dual(x, x.sin()), w)).tangent
        each = torch.func.vmap(torch.func.grad(lambda w, x: conv(x, w).square().sum()), (None, 0))
        return tangent, torch.func.jvp(lambda x: conv(x, w), (x,), (x.cos(),))[1], each(w, x)

    assert_like_eager(results(ours.conv2d), results(functional.conv2d))


def test_a_photo_gets_pytorchs_format(device):
    x = torch.randn(5, 6, 3, device=device).permute(2, 0, 1)[None]
    assert ours.Conv2d(3, 4, 3, device=device)(x).view(1, -1).shape == (1, 48)


def test_a_meta_input_is_checked():
    with pytest.raises(ValueError, match="channels"):
        ours.Conv2d(3, 4, 3, device="meta")(torch.empty(1, 5, 8, 8, device="meta"))


def test_odd_gradients_are_read_rightly(device):
    """PyTorch has tensors that are negated lazily, zeros without memory, and batches of them."""
    x, w = leaves(device, (1, 2, 4, 4), (3, 2, 3, 3))
    negated = torch.randn(1, 3, 2, 2, dtype=torch.complex128, device=device).conj().imag

    def gradients(conv):
        y = conv(x, w)
        grad = functools.partial(torch.autograd.grad, inputs=(x, w), retain_graph=True)
        batch = grad(y, grad_outputs=torch.stack([negated, y.detach()]), is_grads_batched=True)
        return grad(y, grad_outputs=negated), grad(y.sgn().sum()), batch

    assert_like_eager(gradients(ours.conv2d), gradients(functional.conv2d))


@pytest.mark.gpu
def test_training_follows_the_current_stream():
    x, w = (torch.zeros(1, 1, n, n, device="cuda", requires_grad=True) for n in (3, 2))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for value in (1, 2):
            hold_up(stream)
            x.detach().fill_(value), w.detach().fill_(1)
            y = ours.conv2d(x, w)
            (dw,) = torch.autograd.grad(y, w, y.detach())
            assert dw.unique().tolist() == [16 * value**2]


@pytest.mark.gpu
@pytest.mark.parametrize("is_external", [False, True])
def test_a_tensor_from_another_stream_may_be_dropped_at_once(is_external):
    x, w = torch.zeros(1, 1, 500, 500, device="cuda"), torch.ones(1, 1, 3, 3, device="cuda")
    owner = db.Stream("cuda")
    busy = torch.cuda.ExternalStream(owner.ptr) if is_external else torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        ours.conv2d(x, w)
        torch.cuda.synchronize()
        hold_up(busy)
        y = ours.conv2d(x, w)
    del x
    reused = [torch.full((1, 1, 500, 500), 9.0, device="cuda") for _ in range(6)]
    torch.cuda.synchronize()
    assert (y.unique().tolist(), len(reused)) == ([0], 6)


def test_each_operand_is_recorded_on_the_stream(monkeypatch):
    operands, recorded = (torch.ones(1, 1, 3, 3), torch.ones(1, 1, 2, 2), torch.ones(1)), []
    monkeypatch.setattr(current_place(CPU), "torch_stream", "current")
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: recorded.append((id(t), s)))
    for _ in range(2):
        ours.conv2d(*operands)
    assert recorded == [(id(each), "current") for each in operands] * 2


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_results_are_the_same_where_operands_must_be_held(monkeypatch, memory_format):
    monkeypatch.setattr(current_place(CPU), "needs_keepalive", True)
    x, bias = torch.randn(2, 3, 6, 6, requires_grad=True), torch.randn(4, requires_grad=True)
    w = torch.randn(4, 3, 3, 3).to(memory_format=memory_format).requires_grad_()

    def results(conv):
        y = conv(x, w, bias)
        with torch.inference_mode():
            unbiased = conv(x, w)
        return y, unbiased, torch.autograd.grad(y.square().sum(), (x, w, bias))

    assert_like_eager(results(ours.conv2d), results(functional.conv2d))


@pytest.mark.gpu
def test_a_training_step_can_be_captured():
    def replayed(conv):
        model, x = network(conv, "cuda"), torch.randn(4, 3, 12, 12, device="cuda")
        graphed = torch.cuda.make_graphed_callables(model, (torch.zeros_like(x),))
        graphed(x).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    for actual, expected in zip(replayed(ours.Conv2d), replayed(nn.Conv2d), strict=True):
        assert_near(actual, expected)


@pytest.mark.gpu
def test_compiled_code_may_use_cuda_graphs():
    model = torch.compile(network(ours.Conv2d, "cuda"), mode="reduce-overhead")
    expected = losses(network(nn.Conv2d, "cuda"), "cuda")
    with torch.profiler.profile() as profile:
        np.testing.assert_allclose(losses(model, "cuda"), expected, atol=1e-4)
    # Python runs only to warm up and to record: in a few of the twelve steps, for three layers.
    calls = [each for each in profile.events() if each.name == "dnnbind::conv_backward_filter"]
    assert 3 <= len(calls) < 3 * 8


@pytest.mark.gpu
def test_all_memory_is_pytorchs():
    code = """
        import torch
        import dnnbind as db
        from dnnbind.integrations.torch import Conv2d, allocator

        x = torch.ones(8, 64, 32, 32, device="cuda", dtype=torch.float16, requires_grad=True)
        Conv2d(64, 64, 3, device="cuda", dtype=torch.float16)(x).sum().backward()
        before = torch.cuda.memory_allocated()
        with db.options(allocator=allocator):
            y = db.full(1 << 20, 1, stream=db.Stream())
        print(torch.cuda.memory_allocated() - before, db.memory_info().reserved, y[-1].item())
    """
    assert script_output(code) == f"{4 << 20} 0 1.0"
