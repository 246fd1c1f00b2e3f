"""Sphinx's settings, for ``make docs``.

The source folder is the repository's root, so a relative link works both there and on the site.
"""

import re
import sys
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).parents[1]))

import dnnbind
from tools import generate_reference

project = "dnnbind"
release = dnnbind.__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/**"]
exclude_patterns = [".*", "build"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "literal"
add_module_names = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False


def toctree(links: str, caption: str = "") -> str:
    """Return the sidebar's entries for some Markdown links."""
    pages = "\n".join(re.findall(r"\]\((.*?)\.md\)", links))
    options = f":hidden:\n:caption: {caption}" if caption else ":hidden:"
    return f"\n```{{toctree}}\n{options}\n\n{pages}\n```\n"


def add_directives(app: Sphinx, page: str, source: list[str]) -> None:
    """Add what would be noise in plain Markdown: the navigation, and autodoc's directives."""
    if page == root_doc:
        rows = re.findall(r"^\| (.*?) \| (\[.*) \|$", source[0].partition("## Manual")[2], re.M)
        source[0] += "".join(toctree(links, part) for part, links in rows)
    elif page == "docs/reference":
        source[0] += toctree("".join(re.findall(r"\]\(reference/.*?\)", source[0])))
    elif page.startswith("docs/reference/"):
        source[0] = generate_reference.pages(generate_reference.docstrings)[f"{page}.md"]


def allow_suffixes(app: Sphinx, *arguments: Any) -> None:
    """Let a docstring add a letter to a name in backticks, which reStructuredText does not."""
    lines = arguments[-1]
    lines[:] = [re.sub(r"(?<!\w)(`[\w.]+`)(?=\w)", r"\1\\ ", line) for line in lines]


def setup(app: Sphinx) -> None:
    """Connect the hooks."""
    app.connect("source-read", add_directives)
    app.connect("autodoc-process-docstring", allow_suffixes)
