import pytest

import dnnbind as db
from dnnbind._backends.cuda.ops.conv import implicit_costs


@pytest.fixture
def direct_engine():
    """Run the test's convolutions on dnnbind's own kernels."""
    with db.options(device="cuda", engine="direct"):
        yield


@pytest.fixture
def implicit_gemm_last(monkeypatch):
    """Keep the implicit GEMM behind the other engines, whatever its cost model says."""
    monkeypatch.setattr(implicit_costs, "MARGIN", 0)
