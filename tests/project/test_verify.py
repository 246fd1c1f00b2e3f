"""``doctor --verify``: it passes what is right, and reports each fault that is planted."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import dnnbind as db
from dnnbind._core.dtypes import as_dtype
from dnnbind._verify import reference, worker
from dnnbind._verify.cases import ROUND, draw, run_case
from tests.helpers.support import FLOATS, ROOT, run_python, script_output

ON_THE_CPU = ("doctor", "--verify", "--device", "cpu")
FIRST_SORT = ROUND.index("sort")
# Its child processes import a script too, and so get the fault.
SCRIPT = """
import os, signal, sys, time
import dnnbind as db
from dnnbind._backends.cpu import backend, lowerings, tiles
{}
if __name__ == "__main__":
    from dnnbind.__main__ import _main
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    _main()
"""
IN_SORT = "lowerings._FUNCTIONS[lowerings.SortProblem] = fault"

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


@pytest.fixture
def planted(tmp_path):
    """Return a function that writes the command line as a script, with some code ahead of it."""

    def script(*parts):
        (tmp_path / "faulty.py").write_text(SCRIPT.format("\n".join(map(textwrap.dedent, parts))))
        return tmp_path / "faulty.py"

    return script


def until_case(number):
    """Return code that presses Ctrl-C in a case, so that no test depends on the machine's speed."""
    return f"""
        from dnnbind._verify import worker
        run_case = worker.run_case
        def interrupting(case, device):
            if case.number == {number}:
                os.kill(os.getpid(), signal.SIGINT)
                os.kill(os.getppid(), signal.SIGINT)
                time.sleep(100)
            return run_case(case, device)
        worker.run_case = interrupting
    """


def test_a_few_seconds_pass(device):
    flags = "--device", device, "--seconds", 1 if device == "cpu" else 5, "--seed", 3
    done = run_python("-m", "dnnbind", "doctor", "--verify", *flags)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert done.stdout.startswith(f"dnnbind: version {db.__version__}")
    assert re.search(rf"\n[1-9]\d* cases passed on {device} .* seed 3, in \d+ s.\n$", done.stdout)


@pytest.mark.parametrize("number", range(len(ROUND)))
def test_each_kind_passes(number, device):
    outcome = run_case(draw(0, number), device)
    assert not outcome.failed, f"{outcome}\n{outcome.details}"


def test_a_few_rounds_reach_every_kind_dtype_rank_and_engine():
    cases = [draw(5, number) for number in range(4 * len(ROUND))]
    assert {case.kind for case in cases[: len(ROUND)]} == set(ROUND)
    for kind in set(ROUND) - {"filter2d"}:
        assert {case.dtype for case in cases if case.kind == kind} == set(FLOATS)
    for kind in ("fprop", "dgrad", "wgrad", "transposed"):
        own = [case for case in cases if case.kind == kind]
        assert {case.call.start.ndim for case in own} == {3, 4, 5}
        assert {case.settings.get("engine") for case in own} == {None, "cudnn", "direct"}
    assert draw(5, 7).describe() == cases[7].describe() != draw(6, 7).describe()


@pytest.mark.parametrize("error", [0.2, np.nan])
def test_one_wrong_value_is_a_mismatch(error):
    for case in (draw(0, number) for number in range(2 * len(ROUND))):
        wanted, bound = reference.expected(case.call), reference.tolerance(case.call, case.dtype)
        right = [
            v if v.dtype.kind in "bi" else v.astype(as_dtype(case.dtype)) for v in wanted.values
        ]
        assert reference.relative_error(tuple(right), wanted, case.dtype) <= bound
        for i in range(len(right)):
            results = [values.copy() for values in right]
            last = (-1,) * results[i].ndim
            if results[i].dtype.kind in "bi":
                results[i][last] ^= True
            else:
                results[i][last] += error * wanted.scale
            assert reference.relative_error(tuple(results), wanted, case.dtype) > bound


@posix
def test_a_wrong_kernel_is_reported_and_can_be_repeated(planted):
    fault = """
        store = tiles._store
        def fault(problem, arrays, box, sums, scalars):
            wrong = problem.direction.target == "w" and problem.x.dtype == "float16"
            store(problem, arrays, box, sums * 1.01 if wrong else sums, scalars)
        tiles._store = fault
    """
    script = planted(fault, until_case(2 * len(ROUND)))
    done = run_python(script, *ON_THE_CPU, "--seed", 2)
    failures = re.findall(
        r"^Failed (.*)\n  To repeat it: python -m dnnbind (.*)", done.stdout, re.M
    )
    assert (done.returncode, done.stderr, len(failures)) == (1, "", 2)
    assert re.search(r"^\| wgrad +\| +6 \| +2 \|", done.stdout, re.M)
    assert f"2 of {2 * len(ROUND)} cases FAILED on cpu" in done.stdout
    line, command = failures[0]
    assert re.search(r"bound 0.002; engine host.*filter\(x=<float16 \(.*strides.*padding=", line)
    again = run_python(script, *command.split())
    assert (again.returncode, f"Failed {line}\n" in again.stdout) == (1, True)
    assert run_python("-m", "dnnbind", *command.split()).returncode == 0


@posix
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("raise db.CudnnError('planted')", "CudnnError: planted"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "the process died, with exit code -9"),
        # A sticky error: all later work of the process fails.
        (
            "backend.CpuBackend.synchronize = tiles._store = fault; raise db.CudaError('planted')",
            "CudaError: planted",
        ),
    ],
)
def test_the_run_goes_on_after_a_fault(body, words, planted):
    script = planted(f"def fault(*_): {body}", IN_SORT, until_case(len(ROUND) + 4))
    done = run_python(script, *ON_THE_CPU, "--json")
    report = json.loads(done.stdout)
    result = report["verification"]
    assert (done.returncode, result["cases"]) == (1, len(ROUND) + 4)
    assert report["dnnbind"]["version"] == db.__version__
    (failure,) = result["failures"]
    assert failure["case"].startswith(f"case {FIRST_SORT}: {words}")
    assert result["kind"]["sort"] == {"cases": 1, "failed": 1, "worst": None}


def test_a_case_that_takes_too_long_fails(monkeypatch):
    monkeypatch.setattr(worker, "_POLL_SECONDS", 0)
    monkeypatch.setattr(worker, "_HUNG_SECONDS", -1)
    outcome = worker.Worker("cpu", 0).run(0, lambda: None)
    assert (outcome.failed, outcome.fault[:15]) == (True, "no result after")


@posix
def test_ctrl_c_prints_what_was_done_and_a_terminal_gets_the_bar(planted):
    ours, terminal = os.openpty()
    done = subprocess.run(
        [sys.executable, planted(until_case(3)), *ON_THE_CPU],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"PYTHONPATH": str(ROOT), "COLUMNS": "60"},
        text=True,
        timeout=100,
        check=False,
    )
    shown = os.read(ours, 1 << 16).decode()
    for descriptor in (ours, terminal):
        os.close(descriptor)
    assert done.returncode == 128 + signal.SIGINT
    assert re.search(r"Not reached: transposed, .*\n3 cases passed.*interrupted", done.stdout, re.S)
    assert re.search(r"\r\[[#-]+\] \d+ of 60 s, 1 cases, 0 failed", shown)
    assert "Traceback" not in shown


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--verify"], "Nothing was verified.*--device cpu"),
        (["--verify", "--device", "cuda:99"], "Nothing was verified"),
        (["--verify", "--device", "gpu"], "--device: invalid"),
        (["--verify", "--seconds", "nan"], "--seconds: must be"),
        (["--verify", "--seed", "-1"], "--seed: must be 0 or more"),
        (["--seed", "0"], "--seed needs --verify"),
    ],
)
def test_refusals(flags, words):
    done = run_python("-m", "dnnbind", "doctor", *flags, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, bool(re.search(words, done.stderr))) == (2, True)


def test_it_is_loaded_on_demand_and_needs_no_optional_package():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "scipy", "tqdm", "PIL", "pytest"]))
        import dnnbind.__main__
        print("dnnbind._verify" in sys.modules)
        from dnnbind._verify import cases, report
        print(any(cases.run_case(cases.draw(0, n), "cpu").failed for n in range(len(cases.ROUND))))
    """
    assert script_output(code).split() == ["False", "False"]
