"""ONNX's own node cases."""

import re

import onnx
import pytest

import dnnbind as db
from tools import onnx_suite

_SHARDS = 24


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(_SHARDS))
def test_a_gpu_passes_what_the_cpu_passes(shard):
    # Neighbours share kernels, so a shard takes runs of them.
    mine = [case for i, case in enumerate(onnx_suite.cases()) if i // 12 % _SHARDS == shard]
    wrong = []
    for case in mine:
        with db.options(device="cpu"):
            refusal = onnx_suite.refusal_of(case)
        with db.options(device="cuda"):
            try:
                assert onnx_suite.refusal_of(case) == refusal, case.test.name
            except Exception as error:
                wrong.append(f"{case.test.name}: {error!r:.600}")
    assert not wrong, "\n".join(wrong)


def test_no_case_is_wrong_and_the_manual_has_the_outcomes():
    with db.options(device="cpu"):
        page = onnx_suite.page(onnx_suite.run())
    assert float(re.search(r"([\d.]+)%", page)[1]) >= 95
    written = onnx_suite.PAGE.read_text("utf-8")
    if f"onnx {onnx.__version__}," in written:
        assert page == written, "run python -m tools.onnx_suite"


def test_a_wrong_result_is_noticed(monkeypatch):
    (case,) = (each for each in onnx_suite.cases() if each.test.name == "test_relu")
    monkeypatch.setattr(db, "activation", lambda x, name: abs(x))
    with pytest.raises(AssertionError, match="test_relu"):
        onnx_suite.refusal_of(case)
