"""What `torch.compile(backend="dnnbind")` promises around its operators."""

import contextlib
import copy
import gc
import math
import re
import textwrap
import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

from dnnbind.integrations.torch._backend import part
from tests.helpers.support import ROOT, hold_up, run_python, script_output
from tests.pytorch.checks import (
    assert_like_eager,
    assert_near,
    assert_same_kind,
    compiled,
    programs,
    shares,
)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Network(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
            *(nn.Conv2d(8, 16, 3, 2, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
            nn.AdaptiveAvgPool2d(1),
        )
        self.q, self.k, self.gain = nn.Linear(16, 8), nn.Linear(16, 8), nn.Parameter(torch.ones(1))
        self.to(device).eval()

    def forward(self, x):
        x = self.features(x).flatten(1)
        return self.q(x) * self.k(x) * self.gain


def images(device, batch=2, size=8):
    return torch.randn(batch, 3, size, size, device=device)


def test_pytorch_finds_it_by_name(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["dnnbind"]
    (folder := tmp_path / "dnnbind-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: dnnbind\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ndnnbind = {target}\n")
    code = f"""
        import logging, sys, torch
        sys.path.append({str(tmp_path)!r})
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        logging.getLogger("dnnbind").setLevel("INFO")
        print(torch.compile(lambda x: x.relu().lgamma(), backend="dnnbind")(torch.ones(1)).item())
    """
    lines = script_output(code).splitlines()
    assert lines[0].endswith("1 of 2 operators, in 1 part(s); PyTorch runs aten.lgamma.default (1)")
    assert lines[1:] == ["0.0"]


def train_statistics(model):
    model.train()(3 * images(model.gain.device))
    model.eval()


CHANGES = {
    "in place": lambda model: [p.mul_(1.5) for p in model.parameters()],
    "through data": lambda model: [
        p.data.add_(0.25) for p in model.state_dict().values() if p.ndim
    ],
    "new data": lambda model: [setattr(p, "data", p * 2) for p in model.parameters()],
    "loaded": lambda model: model.load_state_dict(Network("cpu").state_dict()),
    "assigned": lambda m: m.load_state_dict(Network(m.gain.device).state_dict(), assign=True),
    "statistics": train_statistics,
}


def test_it_sees_weights_change(device, log):
    model = Network(device)
    fast, x = compiled(model), images(device)
    for change in CHANGES.values():
        for _ in range(3):
            before = fast(x)
        change(model)
        expected = model(x)
        assert not torch.allclose(before, expected)
        assert_like_eager(fast(x), expected)
    assert "convolution" not in shares(log)[2]
    assert all("conv2d + batch_norm + relu" in each for each in programs(log))
    assert len(programs(log)) == 3  # one for each set of addresses


def test_one_graph_serves_many_models(device, log, monkeypatch):
    monkeypatch.setattr(part, "_MAX_WEIGHT_SETS", 2)
    models, x = [Network(device) for _ in range(4)], images(device)
    fast = compiled(lambda model, x: model(x))
    for model in models * 2:
        assert_like_eager(fast(model, x), model(x))
    assert len(programs(log)) == 3


def test_it_keeps_no_weights_alive(device):
    model = Network(device)
    compiled(model)(images(device))
    storage = weakref.ref(model.q.weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_change(dynamic, device, log):
    model = Network(device)

    def function(x):
        x = functional.interpolate(x, scale_factor=2, mode="bilinear")
        cropped = x[..., : x.shape[-1] // 2].lgamma().view(x.shape[0], -1)
        return model(x) / x.shape[-1] ** 0.5, cropped + 1, x.shape[2] * 3

    fast = compiled(function, dynamic=dynamic, fullgraph=True)
    for batch, size in ((2, 6), (3, 7), (5, 4), (4, 9), (3, 7)):
        x = images(device, batch, size).abs() + 1
        assert_like_eager(fast(x), function(x))
    assert sum("dnnbind runs" in each for each in log.messages) <= 3
    assert not [each for each in shares(log)[2] if re.search("conv[o.]|resize|div|add", each)]


def test_sizes_take_any_arithmetic(device):
    def function(x):
        side = x.shape[-1]
        cropped = functional.pad(x[..., : int(side * 0.7)] + 1, (0, math.ceil(side / 4) * 4 - side))
        halved = functional.interpolate(x, scale_factor=0.5, mode="bilinear")
        return cropped, halved * math.acos(1 / side)

    fast = compiled(function)
    for size in (8, 9, 14):
        assert_like_eager(fast(x := images(device, size=size)), function(x))


def test_tangents_are_pytorchs(device):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(images(device), images(device))
        results = (each(x) for each in (compiled(lambda x: x.sin()), torch.sin))
        assert_like_eager(*map(forward_ad.unpack_dual, results))


def test_branches_share_their_parts(device, log):
    def function(x):
        return sum((x * i).exp().lgamma().tanh() for i in (1, 2, 3))

    x = torch.rand(5, device=device)
    assert_like_eager(compiled(function)(x), function(x))
    assert any("in 2 part(s); PyTorch runs aten.lgamma.default (3)" in m for m in log.messages)


def test_results_are_pytorchs_own(device):
    def function(x, state):
        state.add_(1)
        y = functional.relu(x + state)
        return y, y[0], x[1], y.permute(0, 2, 3, 1) * 2, y.contiguous().unfold(2, 2, 2)

    x = images(device).to(memory_format=torch.channels_last)
    fast, state = compiled(function), torch.zeros(8, device=device)
    first, second = fast(x, state), fast(x, state)
    assert state.tolist() == [2] * 8
    expected = function(x, state.zero_())
    assert_like_eager(first, expected)
    for pair in zip(first, expected, strict=True):
        assert_same_kind(*pair)
    assert first[0].data_ptr() == first[1].data_ptr() != second[0].data_ptr()
    assert first[2].data_ptr() == x[1].data_ptr()
    assert first[0].untyped_storage().resizable()


def test_random_numbers_and_read_values_are_pytorchs(device):
    def function(x):
        noise = (x * 2 + torch.randn_like(x)).relu() + torch.rand_like(x)
        return noise[noise > 1] * 2, functional.dropout(noise, 0.5) + noise.max().item()

    results, x = [], images(device)
    for each in (compiled(function, fullgraph=True), compiled(function), function):
        torch.manual_seed(3)
        results.append(each(x))
    assert_like_eager(results[:2], results[2:] * 2)


def test_gradients_are_pytorchs(device, log):
    model, x = Network(device), images(device)
    with torch.enable_grad():
        results = [each(x).square().sum() for each in (compiled(model), model)]
        gradients = [torch.autograd.grad(y, list(model.parameters())) for y in results]
    assert_like_eager(*gradients)
    assert any("torch.no_grad()" in each for each in log.messages)


@pytest.mark.parametrize("mode", ["autocast", "inference", "frozen", "training"])
def test_modes(mode, device, log):
    model, x = Network(device).train(mode == "training"), images(device)
    scope = {
        "autocast": torch.autocast(x.device.type, torch.bfloat16),
        "inference": torch.inference_mode(),
        "frozen": torch.enable_grad(),
        "training": contextlib.nullcontext(),
    }[mode]
    twin = copy.deepcopy(model.requires_grad_(mode != "frozen"))
    with scope:
        assert_near(compiled(model)(x), twin(x), torch.bfloat16 if mode == "autocast" else None)
    assert_like_eager(model.state_dict(), twin.state_dict())
    assert shares(log)[0] > 6


def test_a_size_that_dnnbind_refuses_goes_to_pytorch(device, log):
    def function(x):
        return x.to(torch.int8).t() + x.shape[0], x.sin()

    fast = compiled(function, dynamic=True)
    for size in (6, 200, 200, 7):  # PyTorch wraps 200 round
        x = torch.ones(size, 2, device=device)
        assert_like_eager(fast(x), function(x))
    assert sum("at this size" in each for each in log.messages) == 1


@pytest.mark.parametrize("index", [-1, 4])
def test_a_stray_index_raises(index):
    fast = compiled(nn.Embedding(4, 2))
    fast(torch.tensor([0, 3]))
    with pytest.raises(IndexError, match="out of range"):
        fast(torch.tensor([0, index]))


def test_options(device):
    x = images(device)
    for keywords in ({"mode": "reduce-overhead"}, {"options": {"cuda_graph": False}}):
        assert_near(compiled(lambda x: x + 1, **keywords)(x), x + 1)
    with pytest.raises(Exception, match="unknown option 'fast'"):
        compiled(lambda x: x + 2, options={"fast": True})(x)


def test_threads(device):
    model, xs = Network(device), [images(device) for _ in range(16)]
    fast = compiled(model)
    fast(xs[0])
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(torch.no_grad()(fast), xs))
    assert_like_eager(results, list(map(model, xs)))


def test_it_follows_pytorchs_flags(device, monkeypatch):
    seen, lower = [], part.lowering.lower
    monkeypatch.setattr(part.lowering, "lower", lambda *a: seen.append(a[3]) or lower(*a))
    fast, x = compiled(Network(device)), images(device)
    fast(x)
    assert seen[-1] == (False, False, False)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True, deterministic=True):
        fast(x)
    assert seen[-1] == (True, False, True)


@pytest.mark.gpu
def test_tf32_is_used_only_where_it_is_allowed():
    x, w = torch.randn(8, 64, 16, 16, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")

    def function(x, w):
        return functional.conv2d(x, w), x.view(512, 256) @ w.view(256, 144)

    def are_rounded():
        pairs = zip(fast(x, w), function(x.double(), w.double()), strict=True)
        return [bool((y - exact).abs().max() > 5e-5 * exact.abs().max()) for y, exact in pairs]

    fast = compiled(function)
    assert are_rounded() == [False, False]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert are_rounded() == [True, False]
    torch.set_float32_matmul_precision("high")
    try:
        assert are_rounded() == [False, True]
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
def test_it_follows_the_current_stream_and_joins_a_graph():
    model, x = Network("cuda"), images("cuda")
    fast = compiled(model)
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(3):
            hold_up(stream)
            x.normal_(), model.q.weight.normal_()
            assert_like_eager(fast(x), model(x))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    x.normal_(), model.features[1].weight.normal_()
    graph.replay()
    assert_like_eager(y, model(x))


@pytest.mark.gpu
def test_the_memory_is_pytorchs_and_a_stray_index_is_an_assertion():
    code = """
        import os, torch
        import dnnbind as db
        from tests.pytorch.test_backend import Network, compiled, images

        torch.set_grad_enabled(False)
        fast = compiled(Network("cuda").half())
        for _ in range(3):
            fast(images("cuda").half())
        print(db.memory_info().reserved)
        try:
            compiled(torch.nn.Embedding(4, 2).cuda())(torch.tensor([4]).cuda()).tolist()
        except RuntimeError as error:
            print("device-side assert" in str(error), flush=True)
            os._exit(0)
    """
    done = run_python("-c", textwrap.dedent(code))
    assert done.stdout.split() == ["0", "True"]
    assert "an index is out of range" in done.stderr
