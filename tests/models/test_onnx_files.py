"""Whole models as ONNX files, against ONNX Runtime."""

import importlib.util
import re

import huggingface_hub
import numpy as np
import pytest
import torch

import dnnbind as db
from benchmarks.networks import modules
from benchmarks.networks.front_ends import Onnx
from benchmarks.networks.plain import NETWORKS
from tests.helpers.support import ROOT, run_python
from tests.onnx.models import assert_like_peer, floats, peer, steps

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")

DEVICES = db.devices()
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
MINILM = "Xenova/all-MiniLM-L6-v2"


def assert_in_both_types(path, *feeds, half_tolerance=2e-2):
    """A file serves all devices in one test, since its export is the slow part."""
    for device in DEVICES:
        assert_like_peer(path, *feeds, tolerance=1e-4, device=device)
        options = {"device": device, "dtype": "float16"}
        model = assert_like_peer(path, *feeds[:2], tolerance=half_tolerance, **options)
    return model


@EXPORTERS
@pytest.mark.parametrize("name", list(NETWORKS))
def test_an_exported_network_agrees(name, dynamo, tmp_path):
    if name != "unet" and not importlib.util.find_spec("timm"):
        pytest.skip("needs timm")
    module, path = modules.seeded_module(name, "cpu", "float32", 64), tmp_path / "network.onnx"
    Onnx.save(name, module, path, dynamo)
    rng, other = np.random.default_rng(0), (32, 96) if NETWORKS[name].takes_any_size else (64, 64)
    feeds = [{"x": floats(rng, 1, 3, 64, 64)}, {"x": floats(rng, 3, 3, *other)}]
    found = steps(assert_in_both_types(path, *feeds), **feeds[1])
    if name == "unet":  # the exporters spell a group norm as an instance norm
        assert found.count("group_norm + multiply + add + silu") == 14
        assert "to NHWC" not in found[2:]


@EXPORTERS
def test_whispers_encoder_agrees(dynamo, tmp_path):
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    torch.manual_seed(0)
    encoder = WhisperEncoder(WhisperConfig(encoder_layers=2, max_source_positions=150)).eval()
    for parameter in encoder.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    is_open = {"dynamic_shapes": [{0: "n"}]} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    path, options = tmp_path / "encoder.onnx", {"dynamo": dynamo, "verbose": False, **is_open}
    torch.onnx.export(encoder, (torch.zeros(2, 80, 300),), path, input_names=["x"], **options)
    feeds = [{"x": floats(np.random.default_rng(n), n, 80, 300)} for n in (1, 3)]
    assert steps(assert_in_both_types(path, *feeds), **feeds[0]).count("attention") == 2


def download(repository, filename):
    try:
        return huggingface_hub.hf_hub_download(repository, filename, etag_timeout=3)
    except OSError as error:
        pytest.skip(f"needs {repository} from the Hugging Face hub: {error}")


def test_minilm_agrees():
    rng, feeds = np.random.default_rng(0), []
    for batch, length in ((3, 21), (1, 1), (2, 130)):
        ids = rng.integers(1000, 30000, (batch, length))
        mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
        feeds.append({"input_ids": ids, "attention_mask": 1 * mask, "token_type_ids": ids % 2})
    model = assert_in_both_types(download(MINILM, "onnx/model.onnx"), *feeds, half_tolerance=5e-3)
    assert steps(model, **feeds[0]).count("attention") == 6


def test_a_piper_voice_agrees(device):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, scales = download("rhasspy/piper-voices", voice), np.float32([0, 1, 0])
    # The phonemes of "hello", and of its first half, with a pause after each.
    ids = np.int64([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    feeds = [
        {"input": ids[:, :n], "input_lengths": np.int64([n]), "scales": scales} for n in (15, 7)
    ]
    assert_like_peer(path, *feeds, tolerance=1e-3)

    half, (expected,) = db.onnx.load(path, dtype="float16"), peer(path).run(None, feeds[0])
    speech = half(**feeds[0])[0].numpy()
    assert np.corrcoef(speech.ravel(), expected.ravel())[0, 1] > 0.999
    noisy = feeds[1] | {"scales": np.float32([0.667, 1, 0.8])}
    first, second = (half(**noisy)[0].numpy().ravel()[:2000] for _ in range(2))
    assert 0 < abs(first - second).max() <= 2


def test_the_example_finds_the_likeliest_answer(device):
    download(MINILM, "onnx/model.onnx")
    done = run_python(ROOT / "examples" / "run_onnx.py", "--device", device)
    assert done.returncode == 0, done.stderr
    assert re.match(r"  0\.\d\d  Half precision", done.stdout)
