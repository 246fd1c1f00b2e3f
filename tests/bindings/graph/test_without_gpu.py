"""The graph's GPU tests on a mock: cuDNN plans and compiles each, and all host code runs."""

from pathlib import Path

import pytest

import dnnbind as db
from tests.helpers.mock_gpu import run_tests
from tests.helpers.support import needs_cudnn


@needs_cudnn
@pytest.mark.parametrize(
    ("file", "selection"),
    [
        ("test_plans.py", ""),
        ("test_limits.py", ""),
        ("test_nodes.py", "pointwise or activations"),
        ("test_nodes.py", "not (pointwise or activations)"),
    ],
)
def test_every_graph_plans(file, selection, tmp_path):
    if db.cuda_available():
        pytest.skip("the tests themselves run here")
    summary = run_tests(tmp_path, Path(__file__).with_name(file), "-k", selection)
    assert " passed" in summary
