"""``python -m dnnbind``."""

from __future__ import annotations

import argparse
import sys

from dnnbind._core import cache

_NOUNS = {"choice": "tuned choices", "kernel": "compiled kernels", "plan": "compiled cuDNN plans"}


def _cache(clear: bool) -> None:
    entries = cache.entries()
    size = f"{sum(entry.nbytes for entry in entries) / 2**20:.1f} MiB"
    if clear:
        for entry in entries:
            entry.path.unlink(missing_ok=True)
        print(f"{cache.folder()}: removed {len(entries)} files, {size}")
        return
    print(f"{cache.folder()}: {size} of at most {cache.MOST_BYTES >> 20} MiB")
    for kind in reversed(cache.KINDS):
        print(f"{_NOUNS[kind]}: {sum(entry.kind == kind for entry in entries)}")
    for title in sorted(entry.title() for entry in entries if entry.kind == "choice"):
        print(f"  {title}")


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dnnbind")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("cache", help="show the tuned choices and kernels on disk")
    command.add_argument("--clear", action="store_true", help="remove them instead")
    try:
        _cache(parser.parse_args().clear)
    except (OSError, RuntimeError) as error:
        sys.exit(f"{parser.prog}: {error}; DNNBIND_CACHE_DIR names the cache's folder")


if __name__ == "__main__":
    _main()
