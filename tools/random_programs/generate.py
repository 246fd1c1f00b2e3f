"""Draw a program from a seed."""

from __future__ import annotations

import random

import numpy as np

import dnnbind as db
from tools.random_programs import arrays, layers
from tools.random_programs.builder import Builder, UnsuitableError
from tools.random_programs.program import LARGEST_OFFSET, Array, Call, Line, Program

STEPS = layers.STEPS | arrays.STEPS
MOST_LINES = 14


def _results(b: Builder) -> str:
    """Return the text of what the function returns. Some unread values stay dead code."""
    unread = [each for each in b.pool if not each.is_read and b.chance(0.8)]
    names = [each.name for each in dict.fromkeys([*b.results, *unread, b.pool[-1]])]
    if b.chance(0.2):
        extra = b.choose(*b.pool)
        names.append(b.choose(extra.name, f"{extra}.T", f"{extra}[None]"))
    b.rng.shuffle(names)
    if len(names) == 1 and b.chance(0.8):
        return names[0]
    every, rest = ", ".join(names), ", ".join(names[1:])
    as_tuple = every if rest else f"({every},)"
    return b.choose(as_tuple, as_tuple, f"[{every}]", f"{{'y': {names[0]}, 'rest': [{rest}]}}")


def _aliases(b: Builder, guests: list[Array], owners: list[Array]) -> dict[str, tuple[str, int]]:
    """Put some of the guests in the blocks of owners that come before them."""
    aliases: dict[str, tuple[str, int]] = {}
    for guest in guests:
        earlier = owners[: owners.index(guest)]
        found = [each for each in earlier if each.dtype == guest.dtype and each.name not in aliases]
        if found and b.chance(0.7):
            offset = b.choose(0, 0, 0, 1, 8, LARGEST_OFFSET)
            aliases[guest.name] = b.choose(*found).name, offset
    return aliases


def _calls(b: Builder) -> list[Call]:
    """Return four calls, or six among which the aliasing changes."""
    # With freeze, a weight must not change, so it shares no memory.
    plain = [
        each for each in b.arrays if each.is_plain and not (b.freeze and each.role == "weight")
    ]
    closed_over = [each for each in plain if each.role != "argument"]
    arguments = [each for each in plain if each.role == "argument"]
    fixed = _aliases(b, closed_over, closed_over) if b.chance(0.15) else {}
    owners = [each for each in closed_over if each.name not in fixed] + arguments
    writes_outside = any(b.values[each.name].buffer in b.written for each in plain)
    first, second = (
        _aliases(b, arguments, owners) if b.chance(0.45 if writes_outside else 0.1) else {}
        for _ in range(2)
    )
    order = [first] * 4 if first == second else [first, first, second, first, second, second]
    moves = b.choose(0, 0.5, 0.5, 1)
    return [Call(fixed | each, b.chance(moves), b.chance(0.6)) for each in order]


def _attempt(rng: random.Random) -> Program:
    b, length = Builder(rng), rng.randint(3, 7)
    while len(b.lines) < length:
        rng.choices(list(STEPS), list(STEPS.values()))[0](b)
    if len(b.lines) > MOST_LINES:
        raise UnsuitableError("too long")
    for array in b.arrays:
        if array.role == "state" and b.freeze and b.values[array.name].buffer not in b.written:
            raise UnsuitableError("state that is never written would be frozen")
    return Program(b.arrays, [*b.lines, Line(f"return {_results(b)}")], _calls(b), b.freeze)


def generate(seed: int) -> Program:
    """Return the program of this seed, which is the same for every device."""
    rng = random.Random(seed)
    with db.options(device="cpu"), np.errstate(all="ignore"):
        while True:
            try:
                return _attempt(rng)
            except UnsuitableError:
                continue
