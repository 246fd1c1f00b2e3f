"""`diagnostics` and the doctor, in each state that an installation gets into."""

import gc
import importlib.metadata
import json
import sysconfig
import venv
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pytest

import dnnbind as db
from dnnbind.bindings import cuda, cudnn
from tests.helpers.support import copy_of_cudnn, needs_cudnn, run_python, script_output

DOCTOR = "import runpy; runpy.run_module('dnnbind', run_name='__main__')"


def examine(setup="pass", **environment):
    """Return the doctor's JSON, having checked that its text tells of the same problems."""
    text, data = (
        run_python("-c", f"{setup}\n{DOCTOR}", "doctor", *flags, **environment)
        for flags in ([], ["--json"])
    )
    assert (text.returncode, text.stderr, data.returncode, data.stderr) == (0, "", 0, "")
    report = json.loads(data.stdout)
    for part, problem in report["problems"].items():
        assert f"- {part}: {problem}" in text.stdout
    assert ("No problems" in text.stdout) == (not report["problems"])
    cpu_alone = report["driver"] is None and report["convolutions"]["cpu"] == "works"
    assert ("Work on the CPU needs neither" in text.stdout) == cpu_alone
    return report


@pytest.fixture
def bare(tmp_path):
    """An interpreter with our packages but for NVIDIA's libraries, and its folder for them."""
    if find_library("cudnn"):
        pytest.skip("the system has a cuDNN")
    venv.create(tmp_path, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}))
    for entry in Path(np.__file__).parents[1].iterdir():
        if entry.name.startswith(("numpy", "cuda", "_cuda")):
            (site / entry.name).symlink_to(entry)
    return {"python": tmp_path / "bin" / "python", "LD_LIBRARY_PATH": ""}, site


@needs_cudnn
def test_a_whole_installation():
    report = examine()
    assert set(report["problems"]) == (set() if db.cuda_available() else {"driver"})
    assert list(report["devices"]) == [str(device) for device in db.devices()]
    assert set(report["convolutions"].values()) == {"works"}
    assert len(report["convolutions"]) == 2 * len(db.devices()) - 1
    assert report["dnnbind"]["version"] == db.__version__
    assert report["packages"]["numpy"] == np.__version__
    for title, library in report["libraries"].items():
        assert title.lower() in Path(library["path"]).resolve(strict=True).name
    wheel = next(name for name in report["packages"] if "cudnn" in name)
    assert importlib.metadata.version(wheel).startswith(report["libraries"]["cuDNN"]["version"])


def test_no_gpu():
    report = examine(CUDA_VISIBLE_DEVICES="", DNNBIND_DEVICE="")
    assert "NVIDIA driver" in report["problems"]["driver"]
    assert (report["default_device"], report["convolutions"]) == ("cpu", {"cpu": "works"})


def test_no_cuda_python():
    report = examine("import sys; sys.modules['cuda'] = None", DNNBIND_DEVICE="cpu")
    assert "pip install cuda-bindings" in report["problems"]["driver"]
    assert set(report["libraries"].values()) == {None}


@needs_cudnn
def test_a_driver_that_is_too_old_for_the_wheels():
    needed = db.diagnostics()["libraries"]["cuDNN"]["cuda"]
    report = examine(
        f"from tests.helpers import mock_driver; mock_driver.install({needed * 1000 - 960})"
    )
    remedy = {13: "to 580 or later, or install dnnbind's extra cu12", 12: "to 525 or later."}
    assert report["driver"] == {"cuda": f"{needed - 1}.4"}
    assert (
        f"needs CUDA {needed}. Update the driver {remedy[needed]}" in report["problems"]["driver"]
    )
    assert all("driver is too old" in problem for problem in report["problems"].values())
    assert list(report["convolutions"].values()) == ["works", "fails", "fails"]


@needs_cudnn
def test_a_gpu_that_is_too_old_for_the_wheels():
    report = examine(
        "from tests.helpers import mock_driver; mock_driver.install(CAPABILITY_MAJOR=3)"
    )
    assert "has no sm_30" in report["problems"]["cuda:0"]
    assert "cuda:0" not in report["untested"]


PRETEND = """
import dnnbind as db
from dnnbind.bindings.cudnn import raw
from tests.helpers import mock_driver, mock_machines
mock_driver.install(kind=mock_machines.NoPoolsDriver, CAPABILITY_MAJOR={}, CAPABILITY_MINOR={})
raw.cudnnGetVersion = lambda: {}
"""


@needs_cudnn
@pytest.mark.parametrize(
    ("sm", "version", "expected"),
    [
        (90, 91901, {}),
        (75, 91002, {"cuda:0": "(sm_75) is untested but for", "cuDNN": "9.10.2 is untested."}),
        (87, 92000, {"cuda:0": "(sm_87) is untested.", "cuDNN": "9.20.0 is untested but for"}),
    ],
)
def test_what_is_untested_is_named_and_is_no_problem(sm, version, expected):
    code = PRETEND.format(*divmod(sm, 10), version) + "import json\n"
    report = json.loads(script_output(code + "print(json.dumps(db.diagnostics()))"))
    assert (report["problems"], report["untested"].keys()) == ({}, expected.keys())
    for part, words in expected.items():
        assert words in report["untested"][part]
        assert report["untested"][part].endswith("python -m dnnbind doctor --verify")


@needs_cudnn
@pytest.mark.parametrize("version", [91002, 91100])
def test_an_old_gpu_is_refused_by_each_library_that_has_dropped_it_and_by_no_other(version):
    code = """
x = db.full((1, 1), 3)
print(x.device, x.clone().item())
for call in (
    lambda: x + x,
    lambda: db.bindings.cuda.Kernel("__global__ void f() {}", "f"),
    lambda: db.matmul(x, x),
    db.bindings.cudnn.Handle,
    lambda: db.bindings.curand.Generator(0),
):
    try:
        print(call() is not None)
    except db.CurandError:  # the mock driver has no cuRAND
        print(True)
    except db.DeviceUnavailableError as error:
        print("too old" in str(error) and "sm_70" in str(error) and "refused")
"""
    lines = script_output(PRETEND.format(7, 0, version) + code, DNNBIND_DEVICE="").splitlines()
    usual = "refused" if db.diagnostics()["libraries"]["NVRTC"]["cuda"] >= 13 else "True"
    assert lines == ["cuda:0 3.0", *[usual] * 3, "refused" if version >= 91100 else usual, usual]


@needs_cudnn
def test_a_wrong_result_is_noticed():
    report = examine("from tests.helpers import mock_driver; mock_driver.install()")
    assert set(report["problems"]) == {"cuda:0, cudnn", "cuda:0, direct"}
    assert "instead of [21, 32]" in report["problems"]["cuda:0, direct"]


@needs_cudnn
def test_no_cudnn(bare):
    report = examine(**bare[0])
    assert report["libraries"]["cuDNN"] is None
    assert "could not be loaded" in report["problems"]["cuDNN"]
    assert "pip install '.[cu13]'" in report["problems"]["cuDNN"]


@needs_cudnn
@pytest.mark.parametrize("place", ["wheel", "loader path"])
def test_cudnn_8(place, bare):
    interpreter, site = bare
    folder = site / ("nvidia/cudnn/lib" if place == "wheel" else "elsewhere")
    folder.mkdir(parents=True)
    (folder / "libcudnn.so.8").touch()
    interpreter["LD_LIBRARY_PATH"] = "" if place == "wheel" else str(folder)
    problem = examine(**interpreter)["problems"]["cuDNN"]
    assert f"needs cuDNN 9, but there is only cuDNN 8: {folder}" in problem
    assert "pip install" in problem


@needs_cudnn
def test_mixed_copies(tmp_path):
    other = copy_of_cudnn(tmp_path / "other")
    report = examine(f"import ctypes; ctypes.CDLL({str(other / 'libcudnn_graph.so.9')!r})")
    assert f"mixed with parts loaded from {other}" in report["problems"]["cuDNN"]
    assert "Keep one complete cuDNN 9" in report["problems"]["cuDNN"]


def test_two_wheels_of_cudnn(tmp_path):
    for name in ("nvidia_cudnn_cu12", "nvidia_cudnn_cu13"):
        (info := tmp_path / f"{name}-9.1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 9.1\n")
    report = examine(f"import sys; sys.path.append({str(tmp_path)!r})")
    assert "pip uninstall nvidia-cudnn-cu12 nvidia-cudnn-cu13" in report["problems"]["packages"]


@needs_cudnn
def test_no_headers():
    report = examine("import cuda.pathfinder as p; p.find_nvidia_header_directory = lambda _: None")
    assert report["headers"] is None
    assert '"cuda_fp16.h"' in report["problems"]["headers"]
    assert "extras cu13 and cu12" in report["problems"]["headers"]
    assert set(report["convolutions"].values()) == {"works"}


def test_bad_settings(tmp_path):
    (tmp_path / "file").touch()
    settings = {
        "DNNBIND_DEVICE": "tpu",
        "DNNBIND_PLAN_CACHE_SIZE": "many",
        "DNNBIND_CACHE_DIR": str(tmp_path / "file" / "cache"),
    }
    report = examine(**settings)
    for name, part in zip(settings, ("default_device", "plans", "disk"), strict=True):
        assert name in report["problems"][part]
        assert report["environment"][name] == settings[name]


def test_it_starts_no_context():
    code = "import dnnbind as db; print(db.diagnostics()['handles'], db._backends.started_gpus())"
    assert script_output(code) == "{} []"


def test_it_counts_memory_and_plans(device):
    x = db.zeros((1, 1, 1237))
    gc.collect()
    before = db.diagnostics()
    results = [db.conv1d(x, x[..., :214]) for _ in range(3)]
    after = db.diagnostics()
    assert after["devices"][device]["used"] - before["devices"][device]["used"] == 3 * 4096
    assert after["caches"]["plans"]["hits"] - before["caches"]["plans"]["hits"] >= len(results) - 1


@needs_cudnn
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("cudnn.TensorDescriptor", lambda: cudnn.TensorDescriptor((1, 2, 3, 4))),
        ("cudnn.FilterDescriptor", lambda: cudnn.FilterDescriptor((1, 2, 3, 4))),
        ("cudnn.ConvolutionDescriptor", cudnn.ConvolutionDescriptor),
        ("cudnn.ActivationDescriptor", lambda: cudnn.ActivationDescriptor("RELU")),
        ("cudnn.PoolingDescriptor", lambda: cudnn.PoolingDescriptor("MAX", 2, 0, 2)),
        *(
            pytest.param(kind, make, marks=pytest.mark.gpu)
            for kind, make in {
                "cudnn.Handle": cudnn.Handle,
                "cublas.Handle": db.bindings.cublas.Handle,
                "curand.Generator": lambda: db.bindings.curand.Generator(1),
                "cuda.Stream": cuda.Stream,
                "cuda.Event": cuda.Event,
                "cuda.Memory": lambda: cuda.malloc(1),
                "cuda.Graph": lambda: cuda.Graph(tuple, cuda.Stream()),
                "cuda.Kernel": lambda: cuda.Kernel("__global__ void f() {}", "f"),
            }.items()
        ),
    ],
)
def test_live_handles_are_counted(kind, make):
    def count():
        gc.collect()
        db.release_memory()
        return db.diagnostics()["handles"].get(kind, 0)

    before, owners = count(), [make() for _ in range(3)]
    assert count() == before + 3
    owners[0].close()
    assert count() == before + 2
    del owners
    assert count() == before
