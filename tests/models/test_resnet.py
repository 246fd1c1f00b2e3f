"""examples/resnet.py and the benchmarks' hand-fused ResNet, against PyTorch in float64."""

import functools
import json
import re

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import dnnbind as db
from benchmarks import torch_resnet
from benchmarks.fused_resnet import FusedResNet
from examples import resnet
from tests.helpers.support import ROOT, as_float64, numpy_dtype, run_python, script_output

SCRIPT, SMALL = ROOT / "examples" / "resnet.py", "timm/resnet18.a1_in1k"
# Relative to the largest logit.
TOLERANCE = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}
ALONE = {"HF_HUB_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1"}

seeded = functools.cache(torch_resnet.seeded_resnet50)


@pytest.fixture(scope="module")
def pretrained():
    try:
        huggingface_hub.hf_hub_download(resnet.LABELS, "config.json")
        return safetensors.numpy.load_file(
            huggingface_hub.hf_hub_download(SMALL, "model.safetensors")
        )
    except OSError as error:
        pytest.skip(f"needs {SMALL} from the Hugging Face hub: {error}")


def the_cat():
    pixels = resnet.load_photo(resnet.CAT) / 255
    return np.moveaxis((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], 3, 1)


def assert_logits(weights, images, dtype):
    """Check plain calls, and a compiled function and a graph that first saw other images."""
    x = db.asarray(images, dtype=dtype)
    network, fused = resnet.ResNet(weights, dtype), FusedResNet(weights, dtype)
    compiled = db.compile(network, freeze=True)
    compiled(0 * x)
    expected = torch_resnet.exact(weights, torch.from_numpy(as_float64(x))).numpy()
    for logits in (fused(x), db.capture(fused, 0 * x)(x), network(x), compiled(x)):
        atol = TOLERANCE[dtype] * abs(expected).max()
        np.testing.assert_allclose(as_float64(logits), expected, rtol=0, atol=atol)
    return as_float64(logits)


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_pretrained_logits_match_pytorchs(dtype, pretrained, device):
    egyptian_cat = 285
    assert assert_logits(pretrained, the_cat(), dtype).argmax() == egyptian_cat


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_seeded_resnet50_matches_pytorch(dtype, device):
    shape = (2, 67, 64, 3) if device == "cpu" else (3, 224, 224, 3)
    images = np.random.default_rng(0).standard_normal(shape)
    assert_logits(seeded(), np.moveaxis(images, 3, 1), dtype)


def test_the_pytorch_baseline_is_the_same_network():
    x = torch.randn(1, 3, 64, 64, generator=torch.manual_seed(0))
    folded = torch_resnet.folded(seeded(), "cpu", torch.float32)
    torch.testing.assert_close(
        folded(x), torch_resnet.exact(seeded(), x).float(), atol=1e-4, rtol=0
    )


def test_the_example_names_the_cat_without_a_framework(pretrained, device):
    code = f"""
        import runpy, sys
        sys.modules.update(dict.fromkeys(["torch", "cupy", "jax", "tensorflow"]))
        sys.argv[1:] = ["--model", "{SMALL}", "--device", "{device}"]
        runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
    """
    *classes, time = script_output(code, **ALONE).splitlines()
    found = [re.fullmatch(r" *([\d.]+)%  (.*)", line).groups() for line in classes]
    exact = torch_resnet.exact(pretrained, torch.from_numpy(the_cat())).softmax(1).topk(5).values
    np.testing.assert_allclose([float(share) for share, _ in found], 100 * exact[0], atol=0.3)
    assert [name for _, name in found[:2]] == ["Egyptian cat", "tabby, tabby cat"]
    assert re.fullmatch(rf"time: +[\d.]+ ms on {device}, in float(16|32)", time)


@pytest.mark.parametrize("names", [{str(i): f"kind {i}" for i in range(7)}, {"0": "one"}, None])
def test_a_local_file_of_other_classes_in_bfloat16(names, tmp_path):
    """Without names for them, the classes get numbers."""
    weights = {name: w.astype(numpy_dtype("bfloat16")) for name, w in seeded().items()}
    weights |= {name: weights[name][:7] for name in ("fc.weight", "fc.bias")}
    safetensors.numpy.save_file(weights, model := tmp_path / "Gewichte ü.safetensors")
    if names:
        (tmp_path / "config.json").write_text(json.dumps({"id2label": names}), "utf-8-sig")
    done = run_python(SCRIPT, "--model", model, "--labels", tmp_path, "--device", "cpu", **ALONE)
    named = names is not None and len(names) == 7
    assert (done.returncode, "no class names" in done.stderr) == (0, not named)
    assert len(re.findall(r"%  kind \d" if named else r"%  class \d", done.stdout)) == 5


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layer3.1.bn2.bias": None}, "layer3.1.bn2.bias, of 1 axes, is missing"),
        ({"layer1.0.se.fc1.weight": np.ones(3)}, "layer1.0.se.fc1.weight has no place"),
        ({"bn1.weight": np.ones(1)}, "bn1 do not fit the 64 filters"),
        ({"layer1.0.conv2.weight": np.ones((64, 2, 3, 3))}, "no plain ResNet: x has 64"),
        ({"fc.bias": np.full(1000, np.nan)}, "not finite"),
        (b"", "not a whole safetensors file"),
        (b"PK\x03\x04 a pickle of PyTorch's", "not a whole safetensors file"),
        ("missing.safetensors", "there is no file"),
        ("weights/missing.safetensors", "there is no file"),
        ("weights/missing.pth", "there is no file"),
        ({"fc.bias": np.ones(1000, ml_dtypes.float8_e4m3fn)}, "NumPy lacks"),
        ("timm/missing", "the hub gave no model.safetensors"),
    ],
)
def test_wrong_weights_fail_with_one_line(changes, words, tmp_path):
    model = changes if isinstance(changes, str) else tmp_path / "model.safetensors"
    if isinstance(changes, bytes):
        model.write_bytes(changes)
    elif isinstance(changes, dict):
        weights = {name: w for name, w in (seeded() | changes).items() if w is not None}
        safetensors.numpy.save_file(weights, model)
    done = run_python(SCRIPT, "--model", model, "--device", "cpu", **ALONE)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert words in done.stderr
