"""`Builder`, which writes a program line by line.

It runs each line on the CPU as it goes, which gives the shapes, and which values share memory.
"""

from __future__ import annotations

import dataclasses
import random
import re
from collections.abc import Callable
from typing import Any

import numpy as np

import dnnbind as db
from tools.random_programs.program import Array, Line, Shape

# Axes of equal length let a pass that takes the wrong axis give wrong values instead of an error.
SHAPES = {
    2: [(4, 16), (8, 8), (3, 5)],
    3: [(2, 8, 16), (2, 8, 8), (1, 16, 16)],
    4: [(2, 8, 8, 8), (2, 8, 8, 8), (2, 8, 4, 6), (1, 16, 4, 4), (1, 3, 8, 8)],
}
LARGEST_VALUE = 200
LARGEST_SIZE = 8192
FUNCTIONS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "@": "matmul"}
DISCONTINUOUS = re.compile(r"db\.(floor|round|sign)\(")
NEEDS_POSITIVE = re.compile(r"sqrt\(t|/ t|divide\(")


class UnsuitableError(Exception):
    """The program so far cannot be compared well, and another is drawn."""


@dataclasses.dataclass(eq=False)
class Value:
    """A variable of the program, and a sample of its content."""

    name: str
    sample: db.Tensor
    is_read: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def shape(self) -> Shape:
        """The sample's shape."""
        return self.sample.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.sample.ndim

    @property
    def dtype(self) -> str:
        """The name of the dtype."""
        return self.sample.dtype.name

    @property
    def is_float(self) -> bool:
        """Whether the dtype is a float type."""
        return "float" in self.dtype

    @property
    def buffer(self) -> object:
        """The allocation that it views."""
        return self.sample._open().buffer


class Builder:
    """A program under construction.

    A value is *exact* if every correct implementation gives it the same bits. Only exact values
    may reach a discontinuous function.
    """

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.dtype = rng.choices(["float32", "float16", "float64"], [5, 4, 1])[0]
        self.channels_last, self.freeze = self.chance(0.5), self.chance(0.6)
        self.arrays: list[Array] = []
        self.lines: list[Line] = []
        self.values: dict[str, Value] = {}
        self.pool: list[Value] = []  # what later steps may take as operands
        self.results: list[Value] = []
        self.expressions: list[tuple[Value, str, bool]] = []  # what may be computed again
        self.written: set[object] = set()
        self._is_empty = self.chance(0.03)
        self._interference = self.choose(0, 0, 0.08, 0.2)
        self._samples = np.random.default_rng(rng.getrandbits(32))
        self._names: dict[str, Any] = {"db": db}
        self._inexact: set[object] = set()
        self._read_only: set[object] = set()
        self._shared: set[object] = set()  # the buffers that may alias each other in a call

    # Random choices

    def chance(self, probability: float) -> bool:
        """Return true with this probability."""
        return self.rng.random() < probability

    def choose(self, *options: Any) -> Any:
        """Return one of the options."""
        return self.rng.choice(options)

    def usually(self, usual: Any, *near_misses: Any) -> Any:
        """Return what a pattern needs, or now and then something that must not match it."""
        return self.choose(*near_misses) if self.chance(0.07) else usual

    def options(self, probability: float, **makers: Callable[[], Any]) -> str:
        """Return the text of some of these keyword arguments, each with a leading comma."""
        chosen = [name for name in makers if self.chance(probability)]
        return "".join(f", {name}={makers[name]()}" for name in chosen)

    def prefer(self, dtype: str, channels_last: bool) -> None:
        """Most often take the dtype and layout that a pass needs, unless it is too late."""
        if not self.arrays and self.chance(0.8):
            self.dtype, self.channels_last = dtype, channels_last

    # Operands

    def declare(self, role: str, shape: Shape, dtype: str, **details: Any) -> Value:
        """Add an argument, or an array to close over."""
        name = f"{'x' if role == 'argument' else role[0]}{len(self.values)}"
        if len(shape) > 2 and self.channels_last != self.chance(0.1) and "values" not in details:
            details.setdefault("order", "NHWC" if len(shape) == 4 else "row-major")
        array = Array(name, role, tuple(shape), dtype, **details)
        block = array.draw(self._samples, array.span)
        self._names[name] = array.view(block if array.numpy else db.asarray(block))
        value = self.values[name] = Value(name, db.asarray(self._names[name]))
        self.arrays.append(array)
        if role == "weight" or not array.is_plain:
            self._read_only.add(value.buffer)
        if array.is_plain:
            self._shared.add(value.buffer)
        return value

    def argument(self, shape: Shape, dtype: str | None = None) -> Value:
        """Add an argument that later steps may use too."""
        if self.chance(0.04):
            host = self.declare("argument", shape, dtype or self.dtype, numpy=True)
            value = self.let(f"db.asarray({host})", exact=True, hidden=True)
            self._read_only.add(value.buffer)  # it is a view on the CPU, and a copy on a GPU
        else:
            unusual = {"order": self.choose("reversed", "strided")} if self.chance(0.05) else {}
            value = self.declare("argument", shape, dtype or self.dtype, **unusual)
        self.pool.append(value)
        return value

    def weight(self, shape: Shape, dtype: str, **details: Any) -> str:
        """Return the text of a parameter: closed over, or else an argument or a list."""
        if len(shape) == 1 and 0 < shape[0] <= 8 and "float" in dtype and self.chance(0.08):
            return str([self.choose(0.5, 0.75, 1.0, 1.5, 2.0) for _ in range(shape[0])])
        same = Array("", "weight", tuple(shape), dtype, **details)
        for each in self.arrays:
            if dataclasses.replace(each, name="", order=same.order) == same and self.chance(0.1):
                return each.name
        role = "argument" if self.chance(0.05) else "weight"
        return self.declare(role, shape, dtype, numpy=self.chance(0.2), **details).name

    def find(self, suits: Callable[[Value], Any]) -> Value | None:
        """Return a value that suits, most often the latest."""
        found = [each for each in self.pool if suits(each)]
        return (found[-1] if self.chance(0.7) else self.choose(*found)) if found else None

    def floats(self, *ranks: int, suits: Callable[[Value], Any] = lambda _: True) -> Value:
        """Return floats of one of these ranks, or of any but 0. Only axis 0 is ever empty."""

        def fits(value: Value) -> bool:
            has_rank = value.ndim in ranks if ranks else value.ndim > 0
            return has_rank and value.is_float and all(value.shape[1:]) and suits(value)

        return self.find(fits) or self.argument(self.shape(*ranks))

    def shape(self, *ranks: int) -> Shape:
        """Return one of the usual shapes."""
        first, *rest = self.choose(*SHAPES[self.choose(*ranks or SHAPES)])
        return (0 if self._is_empty else first, *rest)

    def like(self, shape: Shape, dtype: str, unlike: Value | None = None) -> Value:
        """Return a value of this shape and dtype, which is seldom `unlike`."""
        unlike = self.usually(unlike, None)
        found = self.find(lambda v: (v.shape, v.dtype) == (shape, dtype) and v is not unlike)
        return found if found and self.chance(0.75) else self.argument(shape, dtype)

    def is_exact(self, value: Value) -> bool:
        """Return whether a value is free of rounding errors, however the arguments alias."""
        buffers = self._shared if value.buffer in self._shared else {value.buffer}
        return not value.is_float or self._inexact.isdisjoint(buffers)

    def is_writable(self, value: Value) -> bool:
        """Return whether a value may be the target of a write."""
        steps = zip(value.shape, value.sample.strides, strict=True)
        is_broadcast = any(size > 1 and not stride for size, stride in steps)
        return not is_broadcast and value.buffer not in self._read_only

    # Statements

    def _run(self, text: str) -> list[Value]:
        """Run a statement on the samples, and return the values that it names."""
        operands = [self.values[name] for name in re.findall(r"\w+", text) if name in self.values]
        exec(text, self._names)
        return operands

    def _record(self, text: str, target: str, is_exact: bool, bounded: bool) -> None:
        sample = eval(target, self._names)
        is_float = "float" in sample.dtype.name
        if sample.size > LARGEST_SIZE:
            raise UnsuitableError(f"too many elements: {text}")
        if is_float and bounded and not (abs(sample.numpy()) < LARGEST_VALUE).all():
            raise UnsuitableError(f"too large values: {text}")
        if is_float and not is_exact:
            self._inexact.add(sample._open().buffer)
        self.lines.append(Line(text, target if is_float and not is_exact else None))

    def let(self, expression: str, *, exact: bool = False, hidden: bool = False) -> Value:
        """Assign an expression to a new variable. Returns that, or now and then a view of it.

        Args:
            expression: Its text.
            exact: Whether exact operands give an exact result.
            hidden: Keep it from other steps, as it is uninitialised or has huge values.
        """
        name = f"t{len(self.values)}"
        operands = self._run(text := f"{name} = {expression}")
        value = self.values[name] = Value(name, self._names[name])
        for each in operands:
            each.is_read = True
        is_discontinuous = not value.is_float or DISCONTINUOUS.search(expression)
        if is_discontinuous and not all(map(self.is_exact, operands)):
            raise UnsuitableError(f"a discontinuous function of rounded values: {text}")
        is_view = any(each.buffer is value.buffer for each in operands)
        is_exact = is_view or (exact and all(map(self.is_exact, operands)))
        self._record(text, name, is_exact, bounded=not hidden)
        if not hidden:
            self.pool.append(value)
            if not NEEDS_POSITIVE.search(expression):
                self.expressions.append((value, expression, exact))
            if self.chance(self._interference):
                self._interfere(self.choose(value, value, *operands))
            elif value.ndim and self.chance(self._interference / 2):
                return self._shuffled(value)
        return value

    def write(self, value: Value, text: str, *, index: str = "", exact: bool = False) -> Value:
        """Add a statement that writes `value`, or its part `index`."""
        if not self.is_writable(value):
            raise UnsuitableError(f"a write to a broadcast view: {text}")
        before = value.sample.numpy().tobytes()
        operands = self._run(text)
        self._record(text, f"{value}{index}", exact and all(map(self.is_exact, operands)), True)
        if value.sample.numpy().tobytes() != before:  # a copy onto itself is no write
            self.written.add(value.buffer)
        value.is_read = False
        return value

    def binary(self, left: Any, symbol: str, right: Any, *, hidden: bool = False) -> Value:
        """Add an arithmetic operation, in one of its spellings."""
        if symbol in "+*" and self.chance(0.3):
            left, right = right, left
        if self.chance(0.25):
            return self.let(f"db.{FUNCTIONS[symbol]}({left}, {right})", hidden=hidden)
        return self.let(f"{left} {symbol} {right}", hidden=hidden)

    def _interfere(self, value: Value) -> None:
        """Give a value a second reader, or overwrite it. Positive values stay positive."""
        if value not in self.pool or not value.is_float:
            return
        if self.chance(0.3) or not self.is_writable(value):
            self.results.append(value)
        elif self.chance(0.3):
            self.results.append(self.let(f"{value} * 2"))
        elif value.ndim and self.chance(0.5):
            self.write(value, f"{value}[..., :1] = 0.75", index="[..., :1]", exact=True)
        else:
            self.write(value, f"{value} {self.choose('*= 0.5', '+= 0.25')}")

    def _shuffled(self, value: Value) -> Value:
        """Return a view of the same shape, whose elements are in other places."""
        first, second = (self.rng.randrange(value.ndim) for _ in range(2))
        if first != second and value.shape[first] == value.shape[second]:
            axes = list(range(value.ndim))
            axes[first], axes[second] = second, first
            return self.let(f"{value}.permute{tuple(axes)}")
        part = f"{value}[{':, ' * first}{{}}]"
        if self.chance(0.2):
            return self.let(f"db.broadcast_to({part.format(':1')}, {value.shape})")
        if self.chance(0.3):
            return self.let(f"{value}.reshape({value.shape[::-1]}).T", exact=True)
        return self.let(part.format("::-1"))
