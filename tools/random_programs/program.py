"""A program as data: its source, the arrays outside it, and the calls to make."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import dnnbind as db

Shape = tuple[int, ...]
LARGEST_OFFSET = 64


@dataclasses.dataclass(frozen=True)
class Array:
    """An argument, or an array that the function closes over. It is a view of a flat block.

    Attributes:
        name: Its name in the source.
        role: "argument", "weight", or "state", which the function writes.
        shape: Its shape.
        dtype: The name of its dtype.
        order: "row-major", "NHWC", "reversed" or "strided".
        values: "normal", "positive", "index", "mask" or "additive mask".
        scale: The spread of normal values, the bound of indices, or what an additive mask adds.
        numpy: Whether it is a NumPy array instead of a Tensor.
    """

    name: str
    role: str
    shape: Shape
    dtype: str
    order: str = "row-major"
    values: str = "normal"
    scale: float = 1
    numpy: bool = False

    def __str__(self) -> str:
        fields = dataclasses.fields(self)[4:]
        unusual = [each.name for each in fields if getattr(self, each.name) != each.default]
        details = "".join(f", {name}={getattr(self, name)!r}" for name in unusual)
        return f"{self.name}: {self.role}, {self.shape}, {self.dtype}{details}"

    @property
    def span(self) -> int:
        """The elements of the block that it reaches over."""
        return math.prod(self.shape) * (2 if self.order == "strided" else 1)

    @property
    def is_plain(self) -> bool:
        """Whether any moderate values will do, so that it may be written or share its block."""
        return self.values == "normal" and self.scale == 1 and not self.numpy

    def draw(self, rng: np.random.Generator, length: int) -> np.ndarray:
        """Return new values for a block of this length."""
        if self.values.endswith("mask"):
            keep = rng.random(self.shape) < 0.7
            keep[..., 0] = True  # so that no row is masked in full
            block = np.resize(keep, length)
            values = block if self.values == "mask" else np.where(block, 0, self.scale)
        elif self.values == "index":
            values = rng.integers(self.scale, size=length)
        elif self.values == "positive":
            values = rng.uniform(0.5, 2, length)
        elif self.dtype == "bool":
            values = rng.random(length) < 0.5
        elif "int" in self.dtype:
            values = rng.integers(-9, 10, length)
        else:
            values = rng.standard_normal(length) * self.scale
        return values.astype(self.dtype)

    def view(self, block: Any, offset: int = 0) -> Any:
        """Return the array, as a view of `block`."""
        flat = block[offset : offset + self.span : 2 if self.order == "strided" else 1]
        if self.order == "NHWC":
            first, channels, *rest = self.shape
            packed = flat.reshape((first, *rest, channels))
            axes = (0, len(rest) + 1, *range(1, len(rest) + 1))
            return packed.transpose(axes) if self.numpy else packed.permute(axes)
        return (flat[::-1] if self.order == "reversed" else flat).reshape(self.shape)


class Line(NamedTuple):
    """A statement, and the expression for what it writes if that has rounding errors."""

    text: str
    rounded: str | None = None


class Call(NamedTuple):
    """How one call is made.

    Attributes:
        aliases: For each array that lies in another's block, that array's name and an offset.
        moves: Whether the arguments are at new addresses.
        keeps: Whether the caller keeps the results.
    """

    aliases: dict[str, tuple[str, int]]
    moves: bool
    keeps: bool


@dataclasses.dataclass
class Program:
    """A function, and how to call it."""

    arrays: list[Array]
    lines: list[Line]
    calls: list[Call]
    freeze: bool

    def source(self, perturbed: bool = False) -> str:
        """Return the function's text; if `perturbed`, with a `perturb` call after each rounding."""
        names = [each.name for each in self.arrays if each.role == "argument"]
        text = [f"def program({', '.join(names)}):"]
        if state := [each.name for each in self.arrays if each.role == "state"]:
            text.append(f"global {', '.join(state)}")
        for line in self.lines:
            text.append(line.text)
            if perturbed and line.rounded:
                text.append(f"perturb({line.rounded})")
        return "\n    ".join(text)

    def __str__(self) -> str:
        notes = [*self.arrays, *(f"{number}: {call}" for number, call in enumerate(self.calls))]
        return "".join(f"# {note}\n" for note in notes) + self.source()

    def block_length(self, array: Array) -> int:
        """Return the length of an array's block, which has room for the arrays that alias it."""
        guests = {
            name
            for call in self.calls
            for name, (owner, _) in call.aliases.items()
            if owner == array.name
        }
        spans = [each.span for each in self.arrays if each is array or each.name in guests]
        return max(spans) + LARGEST_OFFSET


class Instance:
    """A program's function and memory on one device."""

    def __init__(
        self, program: Program, device: str, perturb: Callable[[db.Tensor], None] | None = None
    ) -> None:
        self.program, self.device = program, device
        self.blocks = {each.name: self._allocate(each) for each in program.arrays}
        self._former_blocks: list[Any] = []
        closed_over = [each for each in program.arrays if each.role != "argument"]
        names = {"db": db, "perturb": perturb} | self._views(closed_over, program.calls[0])
        exec(compile(program.source(perturb is not None), "<program>", "exec"), names)
        self.function = names["program"]

    def _allocate(self, array: Array) -> Any:
        length = self.program.block_length(array)
        if array.numpy:
            return np.empty(length, array.dtype)
        return db.empty(length, dtype=array.dtype, device=self.device)

    def _views(self, arrays: list[Array], call: Call) -> dict[str, Any]:
        """Return each array's view. Equal views of a block are one object."""
        views, made = {}, {}
        for array in arrays:
            owner, offset = call.aliases.get(array.name, (array.name, 0))
            view = array.view(self.blocks[owner], offset)
            views[array.name] = made.setdefault((owner, offset, array.shape, array.order), view)
        return views

    def arguments(self, call: Call, values: dict[str, np.ndarray]) -> list[Any]:
        """Write `values` to the blocks that they name, and return the call's arguments."""
        arguments = [each for each in self.program.arrays if each.role == "argument"]
        for array in arguments if call.moves else ():
            self._former_blocks.append(self.blocks[array.name])  # so that its address stays taken
            self.blocks[array.name] = self._allocate(array)
        for name, block in values.items():
            self.blocks[name][...] = block
        return list(self._views(arguments, call).values())
