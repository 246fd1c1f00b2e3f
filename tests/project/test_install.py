"""What importing does, and what a damaged installation says."""

import builtins

import pytest

import dnnbind as db
from tests.helpers.support import copy_of_cudnn, cudnn_folder, needs_cudnn, script_output

LOAD_FROM = """
    import ctypes, os
    import dnnbind as db
    for file in os.environ["PRELOAD"].split():
        ctypes.CDLL(file)
    try:
        print(db.bindings.cudnn.TensorDescriptor((1, 2, 3, 4)).nbytes)
    except db.LibraryNotFoundError as error:
        print(error)
"""


def test_public_names():
    """The generated reference lists them, so a new one shows there."""
    public = {name for name in dir(db) if not name.startswith("_")}
    assert public - {"integrations", "ndimage", "onnx"} == {
        *db.__all__,
        "abs",
        "compile",
        "max",
        "min",
        "round",
    }


def test_a_star_import_hides_no_builtin_but_sum():
    assert set(db.__all__) & set(dir(builtins)) == {"sum"}


def test_importing_loads_nothing_heavy():
    code = """
        import sys
        import dnnbind
        heavy = {"cuda.pathfinder", "cuda.bindings", "torch", "PIL", "ml_dtypes", "onnx"}
        heavy |= {"dnnbind._compiler", "dnnbind.onnx", "dnnbind.ndimage", "dnnbind.integrations"}
        print(sys.modules.keys() & heavy)
    """
    assert script_output(code) == "set()"


def test_the_cpu_needs_only_numpy():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["cuda", "cuda.bindings", "cuda.pathfinder", "PIL"]))
        import dnnbind as db
        print(db.conv1d([[[1.0, 2.0]]], [[[3.0]]]).tolist())
        asks = db.bindings.cudnn.version, lambda: db.Stream("cuda"), lambda: db.image.imread("a")
        for ask in asks:
            try:
                ask()
            except db.DnnbindError as error:
                print(type(error).__name__, "pip install" in str(error))
    """
    assert script_output(code, DNNBIND_DEVICE="cpu").splitlines() == [
        "[[[3.0, 6.0]]]",
        "LibraryNotFoundError True",
        "DeviceUnavailableError True",
        "LibraryNotFoundError True",
    ]


@needs_cudnn
@pytest.mark.parametrize("part", ["graph", "engines_precompiled"])
def test_an_incomplete_cudnn_names_both_folders(part, tmp_path):
    folder = copy_of_cudnn(tmp_path / "incomplete", without=part)
    message = script_output(
        LOAD_FROM, PRELOAD=str(folder / "libcudnn.so.9"), LD_LIBRARY_PATH=str(cudnn_folder())
    )
    for words in (str(folder), str(cudnn_folder()), f"libcudnn_{part}.so.9", "pip install"):
        assert words in message


@needs_cudnn
def test_parts_of_another_copy_are_noticed(tmp_path):
    other = copy_of_cudnn(tmp_path / "other")
    message = script_output(LOAD_FROM, PRELOAD=str(other / "libcudnn_graph.so.9"))
    assert f"mixed with parts loaded from {other}" in message


@needs_cudnn
def test_the_loader_path_cannot_mix_copies(tmp_path):
    for file in cudnn_folder().glob("libcudnn_*.so.9"):
        (tmp_path / file.name).write_bytes(b"another version")
    assert script_output(LOAD_FROM, PRELOAD="", LD_LIBRARY_PATH=str(tmp_path)) == "96"
