import gc
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import dnnbind as db

pytest.register_assert_rewrite("tests.helpers")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where there is no GPU")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # the workers inherit it, and so share their kernels
        folder = tempfile.TemporaryDirectory(prefix="dnnbind-")
        config.add_cleanup(folder.cleanup)
        os.environ["DNNBIND_CACHE_DIR"] = folder.name
    if config.getoption("--require-gpu"):
        try:
            db.synchronize("cuda")
        except db.DnnbindError as error:
            raise pytest.UsageError(f"--require-gpu: {error}") from error


def pytest_collection_finish():
    """Keep the tests and the frameworks out of each `gc.collect`, which would take a second."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not db.cuda_available():
        pytest.skip("needs a GPU")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("device") == "cpu" and "whole_gpu" in item.fixturenames:
        pytest.skip("whole_gpu would run it on the GPU a second time")


@pytest.fixture(params=[str(device) for device in db.devices()])
def device(request):
    """Run the test once with each device present as the default."""
    with db.options(device=request.param):
        yield request.param


@pytest.fixture
def whole_gpu():
    """Take turns with the other tests that need tens of gigabytes."""
    with FileLock(Path(os.environ["DNNBIND_CACHE_DIR"], "gpu.lock")), db.options(device="cuda"):
        db.release_memory()
        try:
            db.empty(32 << 30, dtype="uint8")
        except MemoryError:
            pytest.skip("needs 32 GiB on the GPU")
        db.release_memory()
        yield
        gc.collect()
        db.release_memory()


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update(db=db, np=np)
