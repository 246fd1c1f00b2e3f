"""A small share of the differential run and of the soak."""

import re

from tests.helpers.support import ROOT, run_python

DIFFERENTIAL, SOAK = (ROOT / "tools" / name for name in ("differential.py", "soak.py"))


def test_random_convolutions_match_float64(device):
    count = 100 if device == "cpu" else 40  # as a GPU compiles for most
    done = run_python(DIFFERENTIAL, "--count", count, "--device", device, "--processes", 2)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(rf"^{count} cases .* 0 mismatches$", done.stdout, re.M)


def test_memory_stays_flat(device):
    calls = 4000 if device == "cpu" else 24_000
    done = run_python(SOAK, "--calls", calls, "--shapes", 20, "--device", device, "--shared")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"| {calls:,} |" in done.stdout


def test_a_leak_is_noticed():
    code = f"""if True:
        import runpy, dnnbind as db
        kept, conv2d = [], db.conv2d
        db.conv2d = lambda *a, **k: kept.append(db.empty(999)) or conv2d(*a, **k)
        runpy.run_path({str(SOAK)!r}, run_name="__main__")
    """
    done = run_python("-c", code, "--calls", 800, "--shapes", 5, DNNBIND_DEVICE="cpu")
    assert (done.returncode, "grew: used" in done.stdout) == (1, True)
