"""Install the wheel, and then a git URL, into clean environments, and use dnnbind in each.

They lie outside the checkout. They convolve with the required dependencies alone, and then run a
model with the extra "onnx". Uncommitted changes count.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
USE = """
import importlib.util, json, pathlib, subprocess, sys
import dnnbind as db

package, source = pathlib.Path(db.__file__).parent, pathlib.Path(sys.argv[1], "dnnbind")
assert package.is_relative_to(sys.prefix), package
wanted = [path.relative_to(source) for path in source.rglob("*") if "__pycache__" not in path.parts]
assert [path for path in wanted if not (package / path).exists()] == []
assert not any(map(importlib.util.find_spec, ("PIL", "torch", "scipy", "tests", "benchmarks")))

x = db.asarray([[[[1, 2, 3]]]], dtype="bfloat16", device="cpu")
assert db.conv2d(x, [[[[1, 10]]]]).tolist() == [[[[21, 32]]]]
assert db.ndimage.uniform_filter([0, 0, 9], 3).tolist() == [0, 3, 6]
report = json.loads(subprocess.check_output([sys.executable, "-m", "dnnbind", "doctor", "--json"]))
assert report["convolutions"]["cpu"] == "works"
assert report["libraries"]["cuDNN"] or "pip install" in report["problems"]["cuDNN"]
"""
RUN_A_MODEL = """
import numpy as np, onnx.parser
import dnnbind as db

text = '''<ir_version: 10, opset_import: ["": 21]>
layer (float[N, 1, 3] x) => (float[N, 1, 2] y) <float[1, 1, 2] w = {1, -2}> {
    sums = Conv(x, w)
    y = Relu(sums)
}'''
onnx.save(onnx.parser.parse_model(text), "layer.onnx")
(y,) = db.onnx.InferenceSession("layer.onnx").run(None, {"x": np.float32([[[5, 1, 3]]])})
assert y.tolist() == [[[3, 0]]], y
"""


def run(*command: str | Path, folder: Path) -> None:
    """Run a command that must succeed."""
    subprocess.run(command, cwd=folder, check=True)


def snapshot(folder: Path) -> Path:
    """Return a repository whose one commit holds the files that git does not ignore."""
    git = "git", f"--git-dir={folder / 'dnnbind.git'}"
    run("git", "init", "--quiet", "--bare", "dnnbind.git", folder=folder)
    run(*git, "--work-tree=.", "add", "--all", folder=ROOT)
    author = "-c", "user.name=dnnbind", "-c", "user.email=", "-c", "commit.gpgsign=false"
    run(*git, *author, "--work-tree=.", "commit", "--quiet", "--message=snapshot", folder=ROOT)
    return folder / "dnnbind.git"


def check(url: str, folder: Path) -> None:
    """Install into a new environment, and use the package there."""
    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    run(python, "-I", "-m", "pip", "install", "--quiet", url, folder=folder)
    run(python, "-I", "-c", USE, ROOT, folder=folder)
    run(python, "-I", "-m", "pip", "install", "--quiet", f"dnnbind[onnx] @ {url}", folder=folder)
    run(python, "-I", "-c", RUN_A_MODEL, folder=folder)
    print(f"{url} installs, convolves and runs an ONNX model")


def main() -> None:
    """Build the wheel from the source distribution, as a release would, and check both ways."""
    with tempfile.TemporaryDirectory() as name:
        repository = snapshot(folder := Path(name))
        run("git", "clone", "--quiet", repository, "source", folder=folder)
        run(sys.executable, "-m", "build", "--quiet", "--outdir=dist", "source", folder=folder)
        (wheel,) = folder.glob("dist/*-py3-none-any.whl")
        check(wheel.as_uri(), folder / "from-wheel")
        # Older pips take a URL with an extra only if it names a host.
        check(f"git+file://localhost{repository.as_posix()}", folder / "from-git")


if __name__ == "__main__":
    main()
