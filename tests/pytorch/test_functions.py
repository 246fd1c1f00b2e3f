"""Each function of `integrations.torch`, against that of `torch.nn.functional`."""

import functools
import inspect
import random

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import dnnbind as db
from dnnbind.integrations import torch as ours
from dnnbind.integrations.torch._operator import OPERATORS
from tests.pytorch.checks import assert_like_eager, assert_near, assert_same_kind, compiled, leaves

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*torch.jit.trace")

IMAGE = {"input": (2, 4, 6, 5)}
#: A function, the shapes of its tensors, and its other arguments. dnnbind runs all of these.
CALLS = [
    ("conv1d", {"input": (2, 4, 7), "weight": (6, 2, 2), "bias": (6,)}, {"groups": 2}),
    ("conv1d", {"input": (4, 7), "weight": (3, 4, 4)}, {"padding": "same"}),
    ("conv2d", IMAGE | {"weight": (3, 4, 3, 2), "bias": (3,)}, {"stride": 2, "padding": 1}),
    ("conv2d", IMAGE | {"weight": (4, 1, 3, 3)}, {"groups": 4}),
    ("conv3d", {"input": (2, 2, 3, 4, 5), "weight": (3, 2, 2, 3, 2)}, {"dilation": (1, 1, 2)}),
    ("conv_transpose1d", {"input": (2, 3, 4), "weight": (3, 2, 3)}, {"dilation": 2}),
    (
        "conv_transpose2d",
        IMAGE | {"weight": (4, 3, 3, 2), "bias": (6,)},
        {"stride": (2, 3), "padding": 1, "output_padding": (1, 2), "groups": 2},
    ),
    ("conv_transpose3d", {"input": (2, 2, 3, 3), "weight": (2, 3, 2, 2, 2)}, {"stride": 2}),
    ("group_norm", IMAGE | {"weight": (4,), "bias": (4,)}, {"num_groups": 2}),
    ("group_norm", {"input": (3, 6, 5)}, {"num_groups": 6, "eps": 0.1}),
    ("layer_norm", IMAGE | {"weight": (5,), "bias": (5,)}, {"normalized_shape": (5,)}),
    ("layer_norm", IMAGE | {"bias": (6, 5)}, {"normalized_shape": [6, 5]}),
    ("interpolate", IMAGE, {"scale_factor": 2}),
    ("interpolate", IMAGE, {"size": (4, 9), "mode": "nearest-exact"}),
    ("interpolate", IMAGE, {"scale_factor": (1.5, 2), "mode": "bilinear"}),
    ("interpolate", IMAGE, {"scale_factor": 1.3, "mode": "bicubic", "align_corners": True}),
    ("interpolate", IMAGE, {"size": 3, "mode": "bilinear", "antialias": True}),
    ("interpolate", IMAGE, {"size": (4, 2), "mode": "area"}),
    (
        "interpolate",
        {"input": (2, 3, 7)},
        {"scale_factor": 0.6, "mode": "linear", "recompute_scale_factor": True},
    ),
    ("interpolate", {"input": (1, 2, 3, 4, 2)}, {"size": (4, 3, 5), "mode": "trilinear"}),
    ("max_pool2d", IMAGE, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("max_pool2d", {"input": (3, 7, 6)}, {"kernel_size": (2, 3), "dilation": (2, 1)}),
    ("avg_pool2d", IMAGE, {"kernel_size": 2}),
    ("avg_pool2d", IMAGE, {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
]
#: And PyTorch serves for these.
OTHERS = [
    ("interpolate", IMAGE, {"scale_factor": 1.3, "mode": "bilinear"}),
    ("interpolate", IMAGE, {"scale_factor": 0.7}),
    ("avg_pool2d", IMAGE, {"kernel_size": 2, "divisor_override": 3}),
    (
        "conv_transpose1d",
        {"input": (2, 3, 4), "weight": (3, 2, 3)},
        {"dilation": 3, "output_padding": 2},
    ),
]


def cases(calls):
    ids = [f"{name}-{i}" for i, (name, *_) in enumerate(calls)]
    return pytest.mark.parametrize(("name", "shapes", "keywords"), calls, ids=ids)


def bound(module, name, shapes, keywords):
    function = getattr(module, name)
    return lambda *tensors: function(**dict(zip(shapes, tensors, strict=True)), **keywords)


def last(tensor):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=formats.get(tensor.ndim, torch.contiguous_format))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in OPERATORS:
            self.calls[function] = args
        return function(*args, **kwargs or {})


@cases(CALLS + OTHERS)
@pytest.mark.parametrize("arrange", [torch.clone, last])
def test_results_formats_and_gradients(name, shapes, keywords, arrange, device):
    dtype = random.Random(f"{keywords} {arrange.__name__}").choice([torch.float32, torch.bfloat16])
    own, theirs = (bound(module, name, shapes, keywords) for module in (ours, functional))
    tensors = [arrange(each) for each in leaves(device, *shapes.values(), dtype=dtype)]
    # PyTorch 2.11's gradient of a padded `avg_pool2d` is wrong on a GPU with channels last.
    y, exact = own(*tensors), theirs(*(each.double().cpu() for each in tensors)).to(device)
    assert y.dtype == dtype
    assert_near(y, exact)
    dy = torch.randn_like(y)
    for pair in zip(*(torch.autograd.grad(each, tensors, dy) for each in (y, exact)), strict=True):
        assert_near(*pair, margin=2)
    for wide in (torch.float32, torch.float64):
        assert_same_kind(*(each(*(t.to(wide) for t in tensors)) for each in (own, theirs)))


@cases(CALLS)
def test_gradcheck(name, shapes, keywords, device):
    function, tensors = bound(ours, name, shapes, keywords), leaves(device, *shapes.values())
    with db.options(deterministic=True):
        assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
        # PyTorch's formulas give the second derivatives of max pooling, with atomics on a GPU.
        assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True, nondet_tol=1e-12)


@functools.cache
def recorded(device):
    with Recorder() as recorder:
        for name, shapes, keywords in CALLS:
            tensors = map(last, leaves(device, *shapes.values()))
            bound(ours, name, shapes, keywords)(*tensors).sum().backward()
    return recorder.calls


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_opcheck(operator, device):
    with db.options(deterministic=True):
        args = recorded(device)[operator]
    args = [a.detach().clone().requires_grad_() if torch.is_tensor(a) else a for a in args]
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@cases(CALLS)
def test_autocast(name, shapes, keywords, device):
    tensors = leaves(device, *shapes.values(), dtype=torch.float32)
    kind, half = tensors[0].device.type, torch.bfloat16
    for x in (tensors[0], tensors[0].to(half))[
        : 1 + (kind == "cuda" or "antialias" not in keywords)
    ]:
        with torch.autocast(kind, half):
            y, expected = (
                bound(module, name, shapes, keywords)(x, *tensors[1:])
                for module in (ours, functional)
            )
        assert y.dtype == expected.dtype
        assert_near(y, expected, half, margin=2)


@cases(CALLS[::2])
def test_tracers(name, shapes, keywords, device):
    own, theirs = (bound(module, name, shapes, keywords) for module in (ours, functional))
    tensors = leaves(device, *shapes.values())
    expected, flops = theirs(*tensors), []
    for function in (own, theirs):
        with FlopCounterMode(display=False) as counter:
            function(*tensors).sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1]
    assert_same_kind(*(each(*(t.to("meta") for t in tensors)) for each in (own, theirs)))

    graph = torch.fx.symbolic_trace(lambda *xs: own(*(xs[i] for i in range(len(tensors)))))
    traced = torch.jit.trace(own, tuple(tensors), check_trace=False)
    aot = torch.compile(own, backend="aot_eager", fullgraph=True, dynamic=True)
    for function in (graph, traced, aot):
        assert_near(y := function(*tensors), expected)
        gradients = (
            torch.autograd.grad(e.square().sum(), tensors, retain_graph=True) for e in (y, expected)
        )
        assert_like_eager(*gradients)
    with torch.no_grad():
        assert_near(compiled(own, fullgraph=True)(*tensors), expected)


@pytest.mark.parametrize("name", sorted({name for name, *_ in CALLS}))
def test_signatures(name):
    theirs = getattr(functional, name)
    if name == "max_pool2d":
        theirs = functional._max_pool2d
    elif inspect.isbuiltin(theirs):
        theirs = torch.overrides.get_testing_overrides()[theirs]

    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(getattr(ours, name)) == parameters(theirs)


@pytest.mark.parametrize("seed", range(12))
def test_random_pools(seed, device):
    rng = random.Random(seed)
    kernel = rng.randint(1, 4), rng.randint(1, 4)
    window = kernel, rng.choice([None, 1, (2, 3)]), [rng.randint(0, k // 2) for k in kernel]
    x, ceil_mode = torch.randn(2, 3, rng.randint(4, 9), rng.randint(4, 9), device=device), seed % 2
    for name in ("max_pool2d", "avg_pool2d"):
        own, theirs = (getattr(module, name) for module in (ours, functional))
        expected = theirs(x, kernel, window[1] or kernel, window[2], ceil_mode=bool(ceil_mode))
        assert_near(own(x, *window, ceil_mode=ceil_mode), expected)


def test_any_integers_and_eps(device):
    x, two = torch.randn(1, 2, 6, 6, device=device), torch.tensor(2)

    def results(module):
        pools = module.avg_pool2d(x, two, np.int64(2)), module.max_pool2d(x, (two, 3), [])
        conv = module.conv2d(x, x.view(2, 1, 6, 6)[..., :2, :2], stride=two, groups=two)
        return pools, conv, module.group_norm(x, np.int32(2), eps=two / 4)

    assert_like_eager(results(ours), results(functional))


def test_a_subclass_sees_pytorchs_function():
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result if function is functional.conv2d else result

    x = torch.randn(1, 1, 3, 3)
    assert_near(ours.conv2d(x, x.as_subclass(Doubled)), 2 * functional.conv2d(x, x))
    assert ours.max_pool2d(x.to_mkldnn(), 2).is_mkldnn


def test_a_gradient_penalty_under_saved_tensor_hooks(device):
    x, w = leaves(device, (2, 4, 4, 4), (4,))

    def gradients(module):
        with torch.autograd.graph.save_on_cpu():
            y = module.max_pool2d(module.group_norm(x, 2, w), 2)
            (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
            return torch.autograd.grad(dx.square().sum(), (x, w))

    assert_like_eager(gradients(ours), gradients(functional))


def test_forward_mode_over_a_backward_pass_raises():
    y = ours.avg_pool2d(x := torch.ones(1, 1, 2, 2, requires_grad=True), 2)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda dy: torch.autograd.grad(y, x, dy), (y.detach(),), (y.detach(),))


def test_what_dnnbind_lacks_is_pytorchs(device):
    x = torch.randn(1, 2, 4, 4, device=device)
    results = (each.max_pool2d(x, 2, return_indices=True) for each in (ours, functional))
    assert_like_eager(*results)
    z = torch.randn(1, 2, 4, dtype=torch.complex64, device=device)
    torch.testing.assert_close(ours.conv1d(z, z), functional.conv1d(z, z))
    assert ours.interpolate(x.to(torch.uint8), scale_factor=2).dtype == torch.uint8


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ours.group_norm(x, 3), "3 groups"),
        (lambda x: ours.group_norm(x, 2, x[0, 0, 0]), "weight must have shape"),
        (lambda x: ours.layer_norm(x, (4,)), "normalized_shape"),
        (ours.interpolate, "size or scale_factor"),
        (lambda x: ours.interpolate(x, 3, align_corners=True), "align_corners"),
        (lambda x: ours.max_pool2d(x, 9), "spans more"),
        (lambda x: ours.avg_pool2d(x, 2, padding=2), "half"),
        (lambda x: ours.max_pool2d(x[0, 0], 2), r"\(C, H, W\)"),
        (lambda x: ours.conv_transpose2d(x, x), "channels"),
        (lambda x: ours.conv3d(x, x), "5 axes"),
    ],
)
def test_bad_arguments(call, message, place):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 4, 6, 5, device=place))
