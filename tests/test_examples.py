"""The examples and the manual's code, run as a user would."""

import re
import runpy
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from support import ROOT, run_python

import dnnbind as db

EXAMPLES = ROOT / "examples"
PAGES = "guide", "embedding", "operations", "images", "porting"


def scipy_edges(path):
    pixels = np.asarray(Image.open(path).convert("RGB"), "int32")
    edges = ndimage.correlate(pixels.sum(2), [[1, 1, 1], [1, -8, 1], [1, 1, 1]], mode="constant")
    return np.dstack([edges.clip(0, 255).astype("uint8")] * 3)


@pytest.mark.parametrize("grey", [False, True])
def test_laplacian_equals_scipy(grey, device, tmp_path):
    photo = tmp_path / "grey.jpg" if grey else EXAMPLES / "cat.png"
    Image.open(EXAMPLES / "cat.png").convert("L").save(tmp_path / "grey.jpg")
    arguments = [photo] * grey + ["-o", tmp_path / "edges.png", "--device", device]
    done = run_python(EXAMPLES / "laplacian.py", *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(f"{device}.*{'host' if device == 'cpu' else 'cudnn'}.* ms", done.stdout, re.S)
    np.testing.assert_array_equal(Image.open(tmp_path / "edges.png"), scipy_edges(photo))


@pytest.mark.parametrize(
    "arguments",
    [["missing.png"], [__file__], ["--device", "cuda:99"], ["-o", "missing/edges.png"]],
)
def test_laplacian_fails_with_one_line(arguments):
    done = run_python(EXAMPLES / "laplacian.py", *arguments, DNNBIND_DEVICE="cpu")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


def test_descriptors():
    done = run_python(EXAMPLES / "descriptors.py")
    if db.cuda_available():
        assert done.returncode == 0
        assert "[[54. 63.]\n [90. 99.]]" in done.stdout
    else:
        assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


def test_detect_finds_the_planted_boxes(device):
    done = run_python(EXAMPLES / "detect.py", "--device", device)
    assert (done.returncode, done.stderr) == (0, "")
    assert "synthetic" in done.stdout
    found = re.findall(r"^(\w+) +0\.\d+ +(\d+) +(\d+) +(\d+) +(\d+)$", done.stdout, re.M)
    planted = runpy.run_path(EXAMPLES / "detect.py")["PLANTED"]
    assert [(name, tuple(map(int, box))) for name, *box in found] == planted


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in PAGES)],
)
def test_the_manuals_code_runs(page, device, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    exec("\n".join(blocks), {})
    assert blocks
    if page == "README.md":
        np.testing.assert_array_equal(Image.open("edges.png"), scipy_edges("examples/cat.png"))


def test_the_manual_names_everything_public():
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    modules = db, db.boxes, db.image, db.bindings.cublas, db.bindings.curand
    names = {name for module in modules for name in module.__all__}
    assert names - set(re.findall(r"\w+", manual)) == set()
