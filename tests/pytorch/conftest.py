import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_and_exact():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def log(caplog):
    """The messages of the back end, with `explain` for each program."""
    caplog.set_level(logging.DEBUG, "dnnbind")
    return caplog
