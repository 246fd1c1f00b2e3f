"""``python -m dnnbind``."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dnnbind._core import disk_cache
from dnnbind._core.device import Device
from dnnbind._core.options import options
from dnnbind._diagnostics import diagnostics
from dnnbind._ops.conv import conv2d
from dnnbind._runtime.devices import default_device, devices
from dnnbind.bindings.cuda._driver import probe
from dnnbind.errors import DnnbindError

_NOUNS = {"choice": "tuned choices", "kernel": "compiled kernels", "plan": "compiled cuDNN plans"}
#: The topics that get a line for each entry.
_TABLES = ("devices", "libraries", "packages", "environment", "caches", "untested", "convolutions")
_VERIFY_SECONDS = 60
# Exit statuses. The last is what a shell gives for Ctrl-C.
_FAILED, _CANNOT_RUN, _INTERRUPTED = 1, 2, 130


def _doctor(arguments: argparse.Namespace) -> None:
    report = diagnostics()
    problems = report.pop("problems")
    report["convolutions"] = dict(_self_tests(problems))
    if arguments.json:
        print(json.dumps(report | {"problems": problems}, indent=2))
        return
    _print_report(report, problems)
    if report["driver"] is None and report["convolutions"]["cpu"] == "works":
        print("\nWork on the CPU needs neither the driver nor NVIDIA's libraries.")


def _print_report(report: dict[str, Any], problems: dict[str, str]) -> None:
    for topic, value in report.items():
        print(*_lines(topic, value), sep="\n")
    print("\nProblems" if problems else "\nNo problems were found.")
    for part, text in problems.items():
        print(f"- {part}: {text}")


def _verify(arguments: argparse.Namespace) -> None:
    """All GPU work happens in a child process, so that no fault on the GPU can lose the report."""
    from dnnbind._verify.report import lines, summary  # noqa: PLC0415 - only this command needs it
    from dnnbind._verify.run import verify  # noqa: PLC0415

    report = diagnostics()
    problems = report.pop("problems")
    if not arguments.json:
        _print_report(report, problems)
        sys.stdout.flush()
    try:
        device = _device_to_verify(arguments.device)
        if str(device) in problems:
            raise ValueError(problems[str(device)])
    except (DnnbindError, ValueError) as error:
        if arguments.json:
            print(json.dumps(report | {"problems": problems}, indent=2))
        print(f"\nNothing was verified. {error}", file=sys.stderr)
        sys.exit(_CANNOT_RUN)
    seconds = arguments.seconds or _VERIFY_SECONDS
    run = verify(str(device), arguments.seed or 0, seconds, arguments.case)
    if arguments.json:
        print(json.dumps(report | {"problems": problems, "verification": summary(run)}, indent=2))
    else:
        if arguments.case is not None:
            print(*(f"\n{outcome.details}" for outcome in run.outcomes))
        print(*lines(summary(run)), sep="\n")
    sys.exit(_FAILED if run.failures else _INTERRUPTED if run.interrupted else 0)


def _device_to_verify(named: Device | None) -> Device:
    """Return the default device, but the CPU only if it was asked for."""
    if named is None and not probe().gpus:
        raise ValueError(f"{probe().problem} To check the CPU instead, pass --device cpu.")
    with options(device=named):
        device = default_device()
    return Device("cuda") if named is None and device == "cpu" else device


def _self_tests(problems: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Convolve with each engine of each device, and add any new failure to `problems`."""
    known = set(problems.values())
    for device in devices():
        for engine in ("auto",) if device == "cpu" else ("cudnn", "direct"):
            name = "cpu" if device == "cpu" else f"{device}, {engine}"
            try:
                with options(device=device, engine=engine):
                    result = conv2d([[[[1.0, 2.0, 3.0]]]], [[[[1.0, 10.0]]]]).tolist()[0][0][0]
                failure = "" if result == [21, 32] else f"It gave {result}, instead of [21, 32]."
            except (DnnbindError, ValueError) as error:
                failure = str(error)
            if failure and failure not in known:
                problems[name] = failure
            yield name, "fails" if failure else "works"


def _lines(topic: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value and topic in _TABLES:
        yield f"{topic}:"
        yield from (f"  {name}: {_words(each)}" for name, each in value.items())
    else:
        yield f"{topic}: {_words(value)}"


def _words(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name} {each}" for name, each in value.items() if each is not None]
    return (", ".join(value) if isinstance(value, list) else value) or "none"


def _cache(arguments: argparse.Namespace) -> None:
    try:
        entries = disk_cache.entries()
        for entry in entries if arguments.clear else ():
            entry.path.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        sys.exit(f"python -m dnnbind: {error}. {disk_cache.FOLDER_HINT}.")
    size = f"{sum(entry.nbytes for entry in entries) / 2**20:.1f} MiB"
    if arguments.clear:
        print(f"{disk_cache.folder()}: removed {len(entries)} files, {size}")
        return
    print(f"{disk_cache.folder()}: {size} of at most {disk_cache.MAX_BYTES >> 20} MiB")
    for kind in reversed(disk_cache.KINDS):
        print(f"{_NOUNS[kind]}: {sum(entry.kind == kind for entry in entries)}")
    for title in sorted(entry.title() for entry in entries if entry.kind == "choice"):
        print(f"  {title}")


def _run(arguments: argparse.Namespace) -> None:
    try:
        from dnnbind.onnx._command import run  # noqa: PLC0415 - only this command needs onnx

        run(arguments)
    except (DnnbindError, ImportError, OSError, ValueError, TypeError, IndexError) as error:
        sys.exit(f"python -m dnnbind: {error}")


def _at_least(minimum: float, kind: type) -> Callable[[str], Any]:
    """Return a parser of finite numbers, for argparse."""

    def number(text: str) -> Any:
        if not minimum <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {minimum} or more, and finite, not {text}")
        return value

    return number


def _add_run_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", type=Path, metavar="MODEL", help="an .onnx file")
    command.add_argument(
        "inputs", nargs="*", metavar="NAME=FILE.npy", help="inputs; any others are random"
    )
    command.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=1x3x224x224",
        help="that of a random input (default: 1 for each open size)",
    )
    command.add_argument("--dtype", metavar="T", help="compute in float16 or bfloat16")
    command.add_argument("--device", type=Device, help="such as cuda:1 or cpu")
    command.add_argument("--output", type=Path, metavar="FILE.npz", help="save the outputs")
    command.add_argument("--explain", action="store_true", help="list the launches")
    command.set_defaults(run=_run)


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dnnbind")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("doctor", help="show what is installed, and what is wrong")
    command.add_argument("--json", action="store_true", help="print it as JSON")
    group = command.add_argument_group("checking a GPU against the CPU's float64")
    group.add_argument(
        "--verify",
        action="store_const",
        dest="run",
        const=_verify,
        default=_doctor,
        help="run seeded random problems; the exit status is 1 if any fails",
    )
    group.add_argument(
        "--seconds", type=_at_least(0.1, float), help=f"for so long (default: {_VERIFY_SECONDS})"
    )
    group.add_argument("--seed", type=_at_least(0, int), help="which problems (default: 0)")
    group.add_argument(
        "--device", type=Device, help="such as cuda:1 or cpu (default: the default GPU)"
    )
    group.add_argument("--case", type=_at_least(0, int), help="repeat only the case of this number")
    command = commands.add_parser("cache", help="show the tuned choices and kernels on disk")
    command.add_argument("--clear", action="store_true", help="remove them instead")
    command.set_defaults(run=_cache)
    _add_run_arguments(commands.add_parser("run", help="run an ONNX model, and time it"))
    arguments, rest = parser.parse_known_args()
    if arguments.run is _run and not any(each.startswith("-") for each in rest):
        arguments.inputs += rest  # those after an option
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    for name in ("seconds", "seed", "device", "case") if arguments.run is _doctor else ():
        if getattr(arguments, name) is not None:
            parser.error(f"--{name} needs --verify")
    arguments.run(arguments)


if __name__ == "__main__":
    _main()
