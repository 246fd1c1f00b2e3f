"""The disk cache of tuned choices, compiled kernels and compiled cuDNN plans.

An entry is one file, named after its key: a checksum, a human-readable title, and the content. The
checksum covers the key too, so a damaged file, or one written for another key, is a miss. Failures
to read or write an entry never reach the caller, and files with other names are left alone.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from dnnbind._core.files import replace_file
from dnnbind._core.version import VERSION

KINDS = ("choice", "kernel", "plan")
MAX_BYTES = 256 << 20
MAX_FILES = 4096
FOLDER_HINT = "DNNBIND_CACHE_DIR names the cache's folder"
# Entries, and the temporary files that a killed process leaves.
_OURS = re.compile(rf"[0-9a-f]{{40}}\.({'|'.join(KINDS)})|\.[0-9a-f]{{32}}\.tmp")
_MAX_TITLE_BYTES = 1000

#: Everything that an entry depends on, besides dnnbind's version.
Key = tuple[str, ...]


class Entry(NamedTuple):
    """A file of the cache."""

    last_used: float
    path: Path
    nbytes: int

    @property
    def kind(self) -> str:
        return self.path.suffix[1:]

    def title(self) -> str:
        with contextlib.suppress(OSError, IndexError), self.path.open("rb") as file:
            return file.read(_MAX_TITLE_BYTES).split(b"\n")[1].decode(errors="replace")
        return "unreadable"


def folder() -> Path:
    """Return where the cache is, or would be."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dnnbind")
    return Path(os.environ.get("DNNBIND_CACHE_DIR") or usual).expanduser()


def check_writable() -> None:
    """Raise unless the folder can be written to, or be made."""
    nearest = next(path for path in (folder(), *folder().absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise PermissionError(f"{nearest} is no folder that can be written to")


def load(kind: str, key: Key) -> bytes | None:
    """Return what was stored under a key, if it is still there and whole."""
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: no home directory
        path = _path(kind, key)
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            checksum, _, body = path.read_bytes().partition(b"\n")
            if checksum.decode("latin-1") == _digest(key, body):
                return body.partition(b"\n")[2]
    return None


def store(kind: str, key: Key, title: str, content: bytes) -> None:
    """Store `content`, and evict the least recently used entries if the cache is too large."""
    body = title.encode() + b"\n" + content
    try:
        path = _path(kind, key)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # an existing file failed to load; drop its permissions too
        replace_file(path, [_digest(key, body).encode(), b"\n", body])
        nbytes = 0
        for count, entry in enumerate(entries(), 1):
            nbytes += entry.nbytes
            if count > MAX_FILES or nbytes > MAX_BYTES:
                entry.path.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        logging.getLogger("dnnbind").info("the cache cannot keep a %s: %s", kind, error)


def entries() -> list[Entry]:
    """Return the cache's files, the most recently used first."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(folder()) as files:
        for file in files:
            with contextlib.suppress(FileNotFoundError):  # another process has evicted the file
                if _OURS.fullmatch(file.name) and file.is_file():
                    status = file.stat()
                    used = max(status.st_atime, status.st_mtime)
                    found.append(Entry(used, Path(file), status.st_size))
    return sorted(found, reverse=True)


def _path(kind: str, key: Key) -> Path:
    return folder() / f"{_digest(key)[:40]}.{kind}"


def _digest(key: Key, body: bytes = b"") -> str:
    return hashlib.sha256(repr((VERSION, *key)).encode() + body).hexdigest()
