"""The manual: its code runs, its links lead somewhere, and its reference is the public API."""

import re
import runpy
import shutil

import numpy as np
import onnx.parser
import pytest
import torch
from PIL import Image

import dnnbind as db
from dnnbind import ndimage
from dnnbind.integrations.torch import backend
from tests.helpers.support import ROOT, needs_cudnn, scipy_edges

PAGES = {
    page: page.read_text("utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
REFERENCE = {
    page.relative_to(ROOT).as_posix(): text
    for page, text in PAGES.items()
    if "reference" in (page.stem, page.parent.name)
}
# The README's "model.onnx".
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
means (float[N, 3, H, W] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }
"""


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page,
            id=page.name,
            marks=needs_cudnn if page.stem in ("README", "bindings", "graphs", "raw") else (),
        )
        for page, text in PAGES.items()
        if "```python" in text
    ],
)
def test_its_code_runs(page, device, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    if "dnnbind" not in torch.compiler.list_backends():  # the package is not installed
        torch._dynamo.register_backend(backend, name="dnnbind")
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.S)), names := {})
    assert len(names) > 1
    if page.name == "README.md":
        np.testing.assert_array_equal(Image.open("edges.png"), scipy_edges("examples/cat.png"))
        assert Image.open("blurred.png").size == Image.open("examples/cat.png").size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_its_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / (file or page.name)).resolve(strict=True)
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_tests_that_it_names_exist():
    named = re.findall(r"`(test_\w+\.py)(?:::(\w+))?`", "".join(PAGES.values()))
    for file, name in named:
        assert f"def {name}" in next((ROOT / "tests").rglob(file)).read_text("utf-8")
    assert named


def test_the_reference_is_the_public_api():
    generated = runpy.run_path(ROOT / "tools" / "generate_reference.py")["pages"]()
    assert generated == REFERENCE, "run python tools/generate_reference.py"


def test_a_page_explains_every_public_name():
    manual = "".join(text for page, text in PAGES.items() if page.parent.name == "docs")
    modules = db, db.boxes, db.image, ndimage, db.bindings.cublas, db.bindings.curand
    names = {name for module in modules for name in module.__all__} | {*db._LIKE_BUILTINS}
    assert names - set(re.findall(r"\w+", manual)) == set()
