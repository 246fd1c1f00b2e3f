"""The disk cache: damage is a miss, and never a failure or a wrong result."""

import os
import subprocess
import sys

import pytest

from dnnbind._backends.cuda.jit import compile as jit
from dnnbind._core import disk_cache
from tests.helpers.support import ROOT, needs_cudnn, run_python

KEY, CONTENT = ("a GPU", "a problem"), bytes(range(256)) * 4


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "кэш" / "of dnnbind"
    monkeypatch.setenv("DNNBIND_CACHE_DIR", str(folder))
    return folder


def stored(key=KEY, kind="kernel"):
    before = {entry.path for entry in disk_cache.entries()}
    disk_cache.store(kind, key, f"the {kind} for {key[-1]}", CONTENT)
    (path,) = {entry.path for entry in disk_cache.entries()} - before
    return path


def test_an_entry_belongs_to_its_kind_key_and_version(monkeypatch):
    assert disk_cache.load("kernel", KEY) is None
    stored()
    assert disk_cache.load("kernel", KEY) == CONTENT
    assert (
        disk_cache.load("choice", KEY) is disk_cache.load("kernel", ("a GPUa", " problem")) is None
    )
    monkeypatch.setattr(disk_cache, "VERSION", "9")
    assert disk_cache.load("kernel", KEY) is None


def test_any_damage_is_a_miss_and_is_mended():
    path, foreign = stored(), stored(("another",)).read_bytes()
    whole = path.read_bytes()
    cut = [whole[:n] for n in range(0, len(whole), 7)]
    flipped = [whole[:n] + bytes([whole[n] ^ 0x80]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in (*cut, *flipped, whole + b"\n", foreign, b"\x80\x04K\x01."):
        path.write_bytes(damaged)
        assert disk_cache.load("kernel", KEY) is None
    path.chmod(0)
    disk_cache.store("kernel", KEY, "", CONTENT)
    assert disk_cache.load("kernel", KEY) == CONTENT
    assert path.stat().st_mode & 0o600 == 0o600


@pytest.mark.parametrize("obstacle", ["a folder for a file", "a file for a folder", "no rights"])
def test_a_cache_that_cannot_be_written_is_no_failure(obstacle, folder, monkeypatch):
    path = stored()
    path.unlink()
    if obstacle == "a folder for a file":
        path.mkdir()
    elif obstacle == "a file for a folder":
        folder.rmdir()
        folder.write_text("mine")
    else:  # permissions would not stop root
        monkeypatch.setattr(type(path), "open", lambda *_: os.close(-1))
    disk_cache.store("kernel", KEY, "", CONTENT)
    assert disk_cache.load("kernel", KEY) is None


@pytest.mark.parametrize("limit", [("MAX_FILES", 3), ("MAX_BYTES", 3 * len(CONTENT) + 500)])
def test_the_least_recently_used_entries_are_evicted(limit, folder, monkeypatch):
    monkeypatch.setattr(disk_cache, *limit)
    for age in range(9):
        os.utime(stored((str(age),)), (age, age))
        (folder / "notes.kernel").write_text("mine")
    kept = [age for age in range(9) if disk_cache.load("kernel", (str(age),))]
    assert kept == [6, 7, 8]
    assert (folder / "notes.kernel").read_text() == "mine"


def test_processes_may_write_at_once(folder):
    code = """if True:
    import sys
    from dnnbind._core import disk_cache
    disk_cache.MAX_FILES = 2
    for i in range(150):
        disk_cache.store("kernel", (str(i % 3),), "", sys.argv[1].encode() * 50_000)
        found = disk_cache.load("kernel", (str(i % 3),))
        assert found in (None, b"a" * 50_000, b"b" * 50_000, b"c" * 50_000)
    """
    writers = [subprocess.Popen([sys.executable, "-c", code, name], cwd=ROOT) for name in "abc"]
    assert [writer.wait(100) for writer in writers] == [0, 0, 0]
    assert len(list(folder.iterdir())) <= 2


@needs_cudnn
def test_a_kernel_is_compiled_once_for_an_architecture(monkeypatch):
    calls, compile_kernel = [], jit.compile_kernel
    monkeypatch.setattr(jit, "compile_kernel", lambda *a: calls.append(a) or compile_kernel(*a))
    first, other, again = (
        jit.machine_code("planning/hold.cu", "hold", "", f"sm_{n}") for n in (90, 80, 90)
    )
    assert first == again != other
    assert len(calls) == 2


def test_the_command_shows_and_clears(folder):
    assert "tuned choices: 0" in run_python("-m", "dnnbind", "cache").stdout
    stored(), stored(kind="choice"), stored(("damaged",), "choice").write_bytes(b"\xff")
    (folder / "mine.txt").touch()
    shown = run_python("-m", "dnnbind", "cache").stdout
    for words in (str(folder), "kernels: 1", "choices: 2", "the choice for a problem"):
        assert words in shown
    assert "removed 3 files" in run_python("-m", "dnnbind", "cache", "--clear").stdout
    assert [path.name for path in folder.iterdir()] == ["mine.txt"]
    done = run_python("-m", "dnnbind", "cache", DNNBIND_CACHE_DIR=str(folder / "mine.txt"))
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
