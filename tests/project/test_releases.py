"""Programs written for a release keep working, and what users stored with it opens."""

import json
import pickle

import numpy as np
import pytest

import dnnbind as db
from tests.helpers.support import ROOT, assert_same
from tools.record_release import public_names, sample_values, stored_objects, surface


@pytest.fixture(params=sorted((ROOT / "tests/data/releases").iterdir()), ids=lambda path: path.name)
def release(request):
    with db.options(device="cpu"):
        yield request.param


def accepts_every_call_of(new, old):
    """Tell whether a parameter list has only gained optional parameters, behind the old ones."""
    old_positional, new_positional = (
        [p for p in each if p.startswith("pos")] for each in (old, new)
    )
    added = [p for p in new if p not in old]
    return (
        set(old) <= set(new)
        and new_positional[: len(old_positional)] == old_positional
        and all("=" in p or p.startswith("var") for p in added)
    )


def test_the_public_surface_is_kept(release):
    released, today = json.loads((release / "surface.json").read_text("utf-8")), surface()
    assert released.keys() - today.keys() == set()
    assert [n for n, old in released.items() if not accepts_every_call_of(today[n], old)] == []


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        (["positional_or_keyword a", "keyword_only b=1", "keyword_only c=2"], True),
        (["positional_or_keyword a", "keyword_only b=2"], False),
        (["positional_or_keyword z=0", "positional_or_keyword a", "keyword_only b=1"], False),
        (["positional_or_keyword a", "keyword_only b=1", "keyword_only c"], False),
    ],
)
def test_a_changed_signature_is_noticed(new, kept):
    assert accepts_every_call_of(new, ["positional_or_keyword a", "keyword_only b=1"]) == kept


def test_pickled_functions_and_classes_are_todays(release):
    stored, today = pickle.loads((release / "references.pickle").read_bytes()), public_names()
    assert [name for name, thing in stored.items() if thing is not today[name]] == []


def test_pickled_objects_open_whole(release):
    today = stored_objects()
    for name, stored in pickle.loads((release / "objects.pickle").read_bytes()).items():
        expected = today[name]
        assert type(stored) is type(expected), name
        if isinstance(stored, db.Tensor):
            assert_same(stored, sample_values(expected.dtype))
            assert (stored.layout, stored.device) == (expected.layout, "cpu")
        elif isinstance(stored, db.Mat):
            assert_same(stored.numpy(), expected.numpy())
        elif isinstance(stored, db.Compiled):
            assert stored(np.float32([4, 9])).tolist() == [2, 3]
        elif isinstance(stored, Exception):
            assert (stored.args, vars(stored)) == (expected.args, vars(expected))
        else:
            assert stored == expected, name


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_text_dumps_open_and_are_written_alike(release, dtype, tmp_path):
    stored = release / f"{dtype}.txt"
    assert_same(np.asarray(db.load_text(stored)), sample_values(dtype))
    db.save_text(tmp_path / "dump.txt", sample_values(dtype))
    assert (tmp_path / "dump.txt").read_bytes() == stored.read_bytes()
