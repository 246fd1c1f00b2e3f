"""Converted models, against the models that they were."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from dnnbind.integrations.torch import Conv2d, convert
from tests.helpers.support import script_output
from tests.pytorch.checks import assert_near, assert_same_kind, compiled, shares, training_losses


def network(device):
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="circular"),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(8, 8, 2, stride=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.AvgPool2d(4),
        nn.Flatten(2),
        nn.Conv1d(8, 4, 1),
        nn.LayerNorm(16),
        nn.Flatten(),
        nn.Linear(64, 4),
    ).to(device)


def batch(device):
    torch.manual_seed(2)
    return torch.randn(8, 3, 8, 8, device=device), torch.arange(8, device=device) % 4


def losses(model, device, autocast, **keywords):
    (x, labels), dtype = batch(device), torch.bfloat16 if autocast else None
    return training_losses(model, x.requires_grad_(), labels, 0.05, 8, dtype, **keywords)


def swapped(model):
    return [type(each).__name__ for each in model if type(each).__module__.startswith("dnnbind")]


def by_dnnbind(y):
    return type(y.grad_fn).__name__.startswith("dnnbind")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_it_trains_alike(autocast, reentrant, device):
    def run(model, x):
        is_plain = reentrant is None
        return model(x) if is_plain else checkpoint_sequential(model, 3, x, use_reentrant=reentrant)

    expected = losses(network(device), device, autocast)
    actual = losses(convert(network(device), everything=True), device, autocast, run=run)
    assert expected[-1] < 0.8 * expected[0]
    np.testing.assert_allclose(actual, expected, atol=0.03 if autocast else 1e-4)


def test_it_trains_alike_on_two_processes(tmp_path):
    code = f"""
        import os
        import torch
        from torch import distributed, nn
        from dnnbind.integrations.torch import convert
        from tests.pytorch.test_convert import batch, network

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        rank = int(os.fork() == 0)
        distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        (x, labels), whole = batch("cpu"), network("cpu")
        shared = nn.parallel.DistributedDataParallel(convert(network("cpu"), everything=True))
        for model, rows in ((whole, slice(None)), (shared, slice(rank, None, 2))):
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            for _ in range(3):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
                optimizer.step()
        torch.testing.assert_close(list(shared.parameters()), list(whole.parameters()))
        distributed.destroy_process_group()
        if rank:
            os._exit(0)
        print(os.wait()[1])
    """
    assert script_output(code, CUDA_VISIBLE_DEVICES="") == "0"


@pytest.mark.parametrize("everything", [False, True])
def test_state_hooks_and_copies(everything, device):
    model, (x, _), seen = network(device), batch(device), []
    expected, before = model(x), model.state_dict(keep_vars=True)
    hook = model[1].register_forward_hook(lambda *_: seen.append(1))
    assert convert(model, everything=everything) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    assert_near(model(x), expected)
    assert seen == [1]
    hook.remove()

    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (copy.deepcopy(model), loaded):
        assert swapped(each) == swapped(model)
        assert by_dnnbind(each[:2](x)) == everything
        assert_near(each(x), expected)
    (plain := network(device)).load_state_dict(model.state_dict())
    model.load_state_dict(plain.state_dict())
    assert_near(torch.fx.symbolic_trace(model)(x), expected)
    assert_near(torch.export.export(model, (x,)).module()(x), expected)
    assert_near(torch.jit.script(model)(x), expected)


def test_what_is_swapped():
    class Own(nn.GroupNorm):
        pass

    model = convert(network("cpu"))
    assert swapped(model) == ["GroupNorm", "MaxPool2d", "Upsample", "AvgPool2d", "LayerNorm"]
    assert len(swapped(convert(model, everything=True))) == 8
    assert by_dnnbind(model[:2](batch("cpu")[0]))
    assert type(convert(nn.Conv2d(1, 1, 1), everything=True)) is Conv2d
    assert type(convert(Own(1, 1), everything=True)) is Own
    with pytest.raises(TypeError, match="Module"):
        convert([model])


def test_a_transposed_layer_takes_an_output_size(device):
    layer, x = nn.ConvTranspose2d(2, 3, 3, 2, device=device), torch.randn(1, 2, 3, 3, device=device)
    expected = layer(x, (8, 7))
    assert_near(convert(layer, everything=True)(x, (8, 7)), expected)


@pytest.mark.parametrize("everything", [False, True])
def test_the_back_end_runs_it(everything, device, log):
    model, (x, _) = network(device), batch(device)
    with torch.no_grad():
        expected = model(x)
        assert_near(compiled(convert(model, everything=everything), fullgraph=True)(x), expected)
    assert not shares(log)[2]


@pytest.mark.gpu
def test_only_large_inputs_leave_pytorch():
    plain = nn.GroupNorm(8, 64, device="cuda")
    layer = convert(copy.deepcopy(plain))
    for size, is_large in ((8, False), (256, True)):
        x = torch.randn(4, size, size, 64, device="cuda").permute(0, 3, 1, 2)
        y, expected = layer(x), plain(x)
        assert by_dnnbind(y) == is_large
        assert_same_kind(y, x if is_large else expected)
        assert_near(y, expected)
