"""The real libraries' messages. Forwarding is per process, so each test starts its own."""

import pytest

import dnnbind as db
from tests.helpers.support import needs_cudnn, script_output

SCRIPT = """
    import contextlib, logging, sys
    import dnnbind as db
    from dnnbind.bindings import cublas, cudnn
    from dnnbind.bindings.cudnn import raw

    style = "%(name)s %(levelname)s %(message)r"
    logging.basicConfig(stream=sys.stdout, level=logging.DEBUG, format=style)
    for level in {levels}:
        db.forward_native_logs(level)
    kept = cudnn.TensorDescriptor((1, 2, 3, 4))
    cublas.version()
    with contextlib.suppress(db.CudnnError):
        raw.cudnnSetTensorNdDescriptor(kept.ptr, 0, -1, None, None)
"""


def messages(*levels):
    lines = script_output(SCRIPT.format(levels=list(levels))).splitlines()
    assert all(line.startswith("dnnbind ") for line in lines)  # the libraries print nothing
    return [line.split(maxsplit=2)[1:] for line in lines]


@needs_cudnn
def test_an_error_comes_whole_and_alone():
    ((level, text),) = messages("warning")
    assert level == "ERROR"
    assert "cudnnSetTensorNdDescriptor" in text
    assert "CUDNN_STATUS_BAD_PARAM" in text  # which is not in its first line


@needs_cudnn
def test_calls_are_traced():
    traced = " ".join(text for level, text in messages(20) if level == "INFO")
    assert "cudnnCreateTensorDescriptor" in traced
    assert "cublasGetProperty" in traced
    assert ["DEBUG"] in [[level] for level, text in messages("DEBUG") if "cublasLt" in text]


@needs_cudnn
def test_none_stops_them():
    assert messages("ERROR", None) == []


def test_missing_libraries_have_nothing_to_say():
    code = """
        import sys
        sys.modules["cuda.pathfinder"] = None
        import dnnbind
        print(dnnbind.forward_native_logs("INFO"))
    """
    assert script_output(code) == "None"


@pytest.mark.parametrize(("level", "error"), [("LOUD", ValueError), (1.5, TypeError)])
def test_a_bad_level(level, error):
    with pytest.raises(error, match="level"):
        db.forward_native_logs(level)
