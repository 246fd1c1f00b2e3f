"""The examples, run as a user would."""

import re
import runpy

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import dnnbind as db
from tests.helpers.support import ROOT, run_python, scipy_edges

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(("grey", "engine"), [(False, "direct"), (True, "cudnn")])
def test_laplacian_equals_scipy(grey, engine, device, tmp_path):
    photo = tmp_path / "grey.jpg" if grey else EXAMPLES / "cat.png"
    Image.open(EXAMPLES / "cat.png").convert("L").save(tmp_path / "grey.jpg")
    arguments = [photo] * grey + ["-o", tmp_path / "edges.png", "--device", device]
    done = run_python(EXAMPLES / "laplacian.py", *arguments, *["--engine", engine] * grey)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(f"{device}.*{'host' if device == 'cpu' else engine}.* ms", done.stdout, re.S)
    np.testing.assert_array_equal(Image.open(tmp_path / "edges.png"), scipy_edges(photo))


@pytest.mark.parametrize(
    "arguments",
    [["missing.png"], [__file__], ["--device", "cuda:99"], ["-o", "missing/edges.png"]],
)
def test_laplacian_fails_with_one_line(arguments):
    done = run_python(EXAMPLES / "laplacian.py", *arguments, DNNBIND_DEVICE="cpu")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


@pytest.mark.parametrize("suffix", [".png", ".npy"])
def test_the_tiled_filter_equals_the_untiled(suffix, device, tmp_path):
    """The photo goes to a cluster of the example's own, and the floats to one that is running."""
    distributed = pytest.importorskip("distributed")
    pixels, output = np.asarray(Image.open(EXAMPLES / "cat.png")), tmp_path / f"sharp{suffix}"
    arguments = ["-o", output, "--tile", 149, "--device", device]
    if suffix == ".png":
        done = run_python(EXAMPLES / "filter_large.py", EXAMPLES / "cat.png", *arguments)
    else:
        np.save(output, pixels := pixels[..., 1] / np.float32(255))
        local = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
        with distributed.LocalCluster(**local) as cluster:
            arguments += "--scheduler", cluster.scheduler_address
            done = run_python(EXAMPLES / "filter_large.py", output, *arguments)
    assert done.returncode == 0, done.stderr
    assert re.search(r"127\.0\.0\.1.*\ntiles: +([6-9]|1\d),", done.stdout)
    result = np.load(output) if suffix == ".npy" else np.asarray(Image.open(output))
    kernel = runpy.run_path(EXAMPLES / "filter_large.py")["unsharp_mask"]()
    np.testing.assert_array_equal(result, db.filter2d(pixels, kernel))
    exact = ndimage.correlate(pixels.astype(float), kernel, mode="mirror", axes=(0, 1))
    exact, atol = (exact, 1e-5) if suffix == ".npy" else (exact.clip(0, 255), 0.501)
    np.testing.assert_allclose(result, exact, atol=atol)
    assert list(tmp_path.iterdir()) == [output]


def test_the_tiled_filter_takes_a_volume(device, tmp_path):
    pytest.importorskip("distributed")
    volume = np.random.default_rng(0).integers(4096, size=(50, 41, 70), dtype="uint16")
    np.save(path := tmp_path / "scan.npy", volume)
    flags = "--volume", "--filter", "gaussian_laplace", "--sigma", 1.5, "--tile", 32
    done = run_python(EXAMPLES / "filter_large.py", path, "-o", path, *flags, "--device", device)
    assert (done.returncode, "for 70x41x50 voxels" in done.stdout) == (0, True), done.stderr
    np.testing.assert_allclose(
        np.load(path), ndimage.gaussian_laplace(volume * 1.0, 1.5), atol=1e-3
    )


def test_each_tiled_filter_overlaps_its_tiles_enough():
    dask = pytest.importorskip("dask")
    example = runpy.run_path(EXAMPLES / "filter_large.py")
    volume = np.random.default_rng(0).random((20, 21, 22, 2), "float32")
    blur = ndimage.gaussian_filter(volume, 1.5, mode="mirror", radius=3, axes=(0, 1, 2))
    for name in example["FILTERS"]:
        size = [1] if "gaussian" in name else [4] if "uniform" in name else []
        theirs = getattr(ndimage, name, lambda x, axes: 2 * x - blur)
        tiles = example["da"].from_array(volume, (8, 8, 8, 2))
        with dask.config.set(scheduler="synchronous"):
            result = example["filter_tiles"](
                tiles, example["Filter"](name, 3, 1, 4), "cpu"
            ).compute()
        np.testing.assert_allclose(result, theirs(volume, *size, axes=(0, 1, 2)), atol=1e-5)


@pytest.mark.parametrize(
    "content",
    [None, b"", np.zeros((4, 4), "int64"), np.zeros(4, "uint8"), np.zeros((4, 4), "float32")],
)
def test_the_tiled_filter_fails_with_one_line(content, tmp_path):
    pytest.importorskip("distributed")
    path = tmp_path / "image.npy"
    if content is not None:
        np.save(path, content) if len(content) else path.touch()
    done = run_python(EXAMPLES / "filter_large.py", path, "-o", tmp_path / "sharp.png")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


def test_descriptors():
    done = run_python(EXAMPLES / "descriptors.py")
    if db.cuda_available():
        assert done.returncode == 0
        assert "[[54. 63.]\n [90. 99.]]" in done.stdout
    else:
        assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


def test_fused_graph():
    done = run_python(EXAMPLES / "fused_graph.py")
    if db.cuda_available():  # it checks its own results
        assert (done.returncode, done.stderr) == (0, "")
        assert re.findall(r"^(.+): \d+ us", done.stdout, re.M) == ["gated float16", "int8"]
    else:
        assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


def test_detect_finds_the_planted_boxes(device):
    done = run_python(EXAMPLES / "detect.py", "--device", device)
    assert (done.returncode, done.stderr) == (0, "")
    assert "synthetic" in done.stdout
    found = re.findall(r"^(\w+) +0\.\d+ +(\d+) +(\d+) +(\d+) +(\d+)$", done.stdout, re.M)
    planted = runpy.run_path(EXAMPLES / "detect.py")["PLANTED"]
    assert [(name, tuple(map(int, box))) for name, *box in found] == planted


def test_the_digits_are_learnt(device):
    done = run_python(EXAMPLES / "train_digits.py", "--device", device, OPENBLAS_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    assert "15/15" in done.stderr
    assert float(re.search(rf"{device}\naccuracy: ([\d.]+)%", done.stdout)[1]) >= 97
