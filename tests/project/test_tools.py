"""A small share of the differential run and of the soak."""

import re
import runpy

import numpy as np
import pytest

from tests.helpers.support import ROOT, run_python

DIFFERENTIAL, SOAK = (ROOT / "tools" / name for name in ("differential.py", "soak.py"))


def test_random_convolutions_match_float64(device):
    count = 300 if device == "cpu" else 40  # as a GPU compiles for most
    done = run_python(DIFFERENTIAL, "--count", count, "--device", device, "--processes", 2)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(rf"^{count} cases .* 0 mismatches$", done.stdout, re.M)


@pytest.mark.parametrize("error", [0.2, np.nan])
def test_one_wrong_value_is_a_mismatch(error):
    tool = runpy.run_path(DIFFERENTIAL)
    for number in range(20):
        call = tool["draw"]([0, number])
        result = call.expected.astype(call.start.dtype)
        assert tool["share_of_tolerance"](call, result) <= 1
        result[(-1,) * result.ndim] += error * call.scale
        assert tool["share_of_tolerance"](call, result) > 1


def test_memory_stays_flat(device):
    calls = 4000 if device == "cpu" else 24_000
    done = run_python(SOAK, "--calls", calls, "--shapes", 20, "--device", device, "--shared")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"| {calls:,} |" in done.stdout


def test_a_leak_is_noticed():
    code = f"""if True:
        import runpy, dnnbind as db
        kept, conv2d = [], db.conv2d
        db.conv2d = lambda **k: kept.append(db.empty(999)) or conv2d(**k)
        runpy.run_path({str(SOAK)!r}, run_name="__main__")
    """
    done = run_python("-c", code, "--calls", 800, "--shapes", 5, DNNBIND_DEVICE="cpu")
    assert (done.returncode, "grew: used" in done.stdout) == (1, True)
