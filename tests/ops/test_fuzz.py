"""Mangled files give the right values or a clean refusal. Set FUZZ_ROUNDS for a longer run."""

import contextlib
import os
import random
import re
import warnings
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import dnnbind as db
from dnnbind._core import disk_cache
from tests.helpers.support import DTYPES, FLOATS, as_float64, numpy_dtype, random_values

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
TOKENS = [
    *b"0 1 9 - + . e E e-99 e99 _ , [ ] : ( ) x nan inf 0x 99999999999999999999".split(),
    *(b"\n", b"\r", b" ", b"\t", b"\0", b"\xff", b"\x0c", "\ufeff\u0661\u2028".encode()),
]


def mangled(rng, content):
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice([0, 0, 1, 1, 2, 9, len(content)])
        copied = content[rng.randrange(len(content) + 1) :][: rng.randrange(20)]
        insert = rng.choice([b"", rng.choice(TOKENS), rng.choice(TOKENS), rng.randbytes(1), copied])
        content = content[:start] + insert + content[end:]
    return content


def plainly_read(content):
    """Return the shape, dtype and values of a dump that is known to be whole."""
    lines = [line.strip() for line in re.split("[\r\n]", content.decode("utf-8-sig"))]
    _, shape, _, dtype, _, _, *words = filter(None, lines)
    dtype = "".join(dtype.partition(":")[2].split())
    if dtype in FLOATS:
        values = [float(word.partition("(")[0]) for word in words]
    else:
        values = [int(Fraction(word)) if float(word) else 0 for word in words]
    return tuple(map(int, re.findall("[0-9]+", shape))), dtype, values


@pytest.mark.parametrize("dtype", DTYPES)
def test_text_dumps(dtype, tmp_path):
    rng, path, read = random.Random(dtype), tmp_path / "dump.txt", 0
    db.save_text(path, random_values(np.random.default_rng(0), (4, 9), dtype))
    whole = path.read_bytes()
    for _ in range(ROUNDS):
        path.write_bytes(content := mangled(rng, whole))
        try:
            loaded = db.load_text(path, device="cpu").numpy()
        except ValueError as error:
            message = str(error)
        else:
            shape, name, values = plainly_read(content)
            assert (loaded.shape, loaded.dtype.name) == (shape, name), content
            if name in FLOATS:
                loaded, values = map(as_float64, (loaded, np.array(values, numpy_dtype(name))))
            np.testing.assert_equal(loaded.ravel().tolist(), list(values), err_msg=repr(content))
            read += 1
            continue
        assert re.fullmatch(r".*dump\.txt, line \d+: .{10,800}", message), content
    assert 0 < read < ROUNDS


def test_cache_files(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNBIND_CACHE_DIR", str(tmp_path))
    rng, key, content = random.Random(0), ("a GPU",), b"the\ncontent\n"
    disk_cache.store("choice", key, "a title", content)
    (entry,) = disk_cache.entries()
    whole = entry.path.read_bytes()
    for _ in range(10 * ROUNDS):
        entry.path.write_bytes(damaged := mangled(rng, whole))
        assert disk_cache.load("choice", key) == (content if damaged == whole else None)
        assert isinstance(entry.title(), str)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.gif", "a.bmp", "a.pgm", "a.webp"])
def test_images(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1 << 20)
    rng, path, exif = random.Random(name), tmp_path / name, Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.arange(48, dtype="uint8").reshape(4, 4, 3)).save(path, exif=exif)
    whole = path.read_bytes()
    for _ in range(ROUNDS):
        path.write_bytes(mangled(rng, whole))
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            pixels = db.image.imread(path, mode="RGB")
            assert (pixels.dtype, pixels.shape[2:]) == (np.uint8, (3,))
