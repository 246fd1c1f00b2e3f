"""examples/vit.py, against transformers."""

import re
import runpy

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image

import dnnbind as db
from tests.helpers.support import ROOT, as_float64, run_python

transformers = pytest.importorskip("transformers")

SCRIPT, CAT = ROOT / "examples" / "vit.py", ROOT / "examples" / "cat.png"
# Relative to the largest logit.
TOLERANCE = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}


@pytest.fixture(scope="module")
def vit():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPT.parent)
        yield runpy.run_path(SCRIPT)


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    """The folder of a model with two layers of ViT-Base's kind."""
    torch.manual_seed(0)
    config = transformers.ViTConfig(num_hidden_layers=2, num_labels=10)
    model = transformers.ViTForImageClassification(config)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder := tmp_path_factory.mktemp("vit"))
    return str(folder)


def assert_logits(vit, model, dtype, batch):
    """Compare with transformers in float64, on the photo that Pillow has resized in float32."""
    pixels = np.asarray(Image.open(CAT).convert("RGB"))
    planes = (Image.fromarray(plane.astype("float32")) for plane in np.moveaxis(pixels, 2, 0))
    image = np.array([plane.resize((224, 224), Image.Resampling.BILINEAR) for plane in planes])
    with torch.no_grad():
        theirs = transformers.ViTForImageClassification.from_pretrained(model).double()
        expected = theirs(torch.from_numpy(as_float64(image)[None] / 127.5 - 1)).logits.numpy()
    network = vit["ViT"](vit["load_config"](model), vit["load_weights"](model), dtype)
    compiled = db.compile(lambda x: network(network.prepare(x)), freeze=True)
    logits = as_float64(compiled(db.Tensor.from_nhwc(np.stack([pixels] * batch))))
    atol = TOLERANCE[dtype] * abs(expected).max()
    np.testing.assert_allclose(logits, expected.repeat(batch, 0), rtol=0, atol=atol)
    return logits


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_seeded_logits_match(dtype, vit, seeded, device):
    assert assert_logits(vit, seeded, dtype, batch=2).shape == (2, 10)


@pytest.fixture(scope="module")
def pretrained(vit):
    try:
        huggingface_hub.hf_hub_download(vit["MODEL"], "model.safetensors", etag_timeout=3)
    except OSError as error:
        pytest.skip(f"needs {vit['MODEL']} from the Hugging Face hub: {error}")
    return vit["MODEL"]


def test_pretrained_logits_match(vit, pretrained, device):
    egyptian_cat = 285
    assert assert_logits(vit, pretrained, "float32", batch=1).argmax() == egyptian_cat


def test_the_script_prints_five_classes(seeded, device):
    done = run_python(SCRIPT, "--model", seeded, "--device", device)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.fullmatch(rf"( *[\d.]+%  LABEL_\d\n){{5}}time: .* ms on {device}.*\n", done.stdout)


@pytest.mark.parametrize(
    ("config", "words"), [(None, "no file"), ("{", "no JSON"), ('{"model_type": "bert"}', "no ViT")]
)
def test_a_wrong_model_fails_with_one_line(config, words, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(config)
    done = run_python(SCRIPT, "--model", tmp_path, DNNBIND_DEVICE="cpu")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert words in done.stderr
