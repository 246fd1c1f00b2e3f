"""A pytest plugin that runs GPU tests on the mock driver. cuDNN plans and compiles; nothing runs.

cuDNN offers the engines that compile at run time only if it can load a ``libcuda.so.1``, and load
their kernels through it. `run_tests` builds one that does no more than that.
"""

import os
import subprocess

import pytest
from cuda.bindings import driver

import dnnbind as db
from tests.helpers import mock_driver
from tests.helpers.support import ROOT, run_python

_LOADERS = ("cuLibraryLoadData", "cuLibraryGetKernel")
_IN_USE = "DNNBIND_TESTS_MOCK_GPU"


def is_mock():
    """Tell whether the GPU is the mock, on which results stay as they were."""
    return _IN_USE in os.environ


def pytest_load_initial_conftests():
    mock_driver.install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except db.CudnnError as error:
        if "stub library" not in str(error):
            raise
        pytest.skip("this cuDNN's engine needs the CUDA runtime, and so a real driver")


def run_tests(folder, *arguments):
    """Run pytest in a process with the mock GPU, and return its summary. No test may fail."""
    names = [name + end for name in dir(driver) if name.startswith("cu") for end in ("", "_v2")]
    stub = int(driver.CUresult.CUDA_ERROR_STUB_LIBRARY)
    source = "".join(
        f"int {name}(void **made) {{ *made = made; return 0; }}\n"
        if name in _LOADERS
        else f"int {name}(void) {{ return {stub}; }}\n"
        for name in dict.fromkeys(names)
    )
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH"))))
    flags = "-m", "pytest", "-q", "-p", __name__, "-p", "no:cacheprovider", "--rootdir", ROOT
    done = run_python(*flags, *arguments, LD_LIBRARY_PATH=path, **{_IN_USE: "1"})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]
