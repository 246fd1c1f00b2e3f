import pytest

import dnnbind as db


@pytest.fixture
def direct_engine():
    """Run the test's convolutions on dnnbind's own kernels."""
    with db.options(device="cuda", engine="direct"):
        yield
