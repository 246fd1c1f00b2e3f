"""Steps that write views, in-place updates, arithmetic, casts and reductions."""

from __future__ import annotations

import math

from tools.random_programs.builder import Builder, UnsuitableError, Value
from tools.random_programs.program import Shape

FLOATS = ("float16", "float32", "float64")


def _any(b: Builder) -> Value:
    """Return a value of any dtype, with at least one axis."""
    return b.find(lambda value: value.ndim) or b.floats()


def _exact(b: Builder) -> Value:
    """Return exact floats. An argument of another spread shares its memory with no other."""
    found = b.find(lambda value: value.is_float and value.ndim and b.is_exact(value))
    return found or b.declare("argument", b.shape(), b.dtype, scale=2)


def _along(axis: int, key: object) -> str:
    return f"[{':, ' * axis}{key}]"


def _index(b: Builder, x: Value) -> str:
    """Return a basic index, which seldom selects nothing."""
    keys = [":"] * x.ndim
    for _ in range(b.choose(1, 1, 2)):
        axis = b.rng.randrange(x.ndim)
        half = x.shape[axis] // 2
        options = ["::2", "::-1", "::-2", f"{half}:", *["0", "-1"] * (x.shape[axis] > 0)]
        options += ["1:", ":-1", "1::2", f":{half}", f"{half}:0:-1"] * (half > 0)
        keys[axis] = "1:1" if b.chance(0.02) else b.choose(*options)
    return f"[{', '.join(keys)}]"


def _shape_after(x: Value, index: str) -> Shape:
    return eval(f"x{index}", {"x": x.sample}).shape


def _view(b: Builder, x: Value) -> Value:
    axis, size = b.rng.randrange(x.ndim), x.sample.size
    kind = b.choose(*["index", "permute", "reshape"] * 3, "broadcast", "split", "copy", "axis")
    if kind == "permute":
        axes = tuple(b.rng.sample(range(x.ndim), x.ndim))
        return b.let(b.choose(f"{x}.permute{axes}", f"{x}.permute{axes}", f"{x}.T"))
    if kind == "reshape":
        shapes = [(size,), x.shape[::-1], (math.prod(x.shape[:-1]), x.shape[-1])]
        shapes.append((*x.shape[:axis], math.prod(x.shape[axis:])))
        shapes += [each.shape for each in b.pool if each.sample.size == size]
        if x.shape[axis] % 2 == 0 and x.ndim < 5:
            shapes.append((*x.shape[:axis], 2, x.shape[axis] // 2, *x.shape[axis + 1 :]))
        return b.let(f"{x}.reshape({b.choose(*shapes)})", exact=True)
    if kind == "broadcast":
        return b.let(f"db.broadcast_to({x}{_along(axis, ':1')}, {x.shape})")
    if kind == "split":
        sizes = [x.shape[axis] // 2, x.shape[axis] - x.shape[axis] // 2]
        parts = [b.let(f"db.split({x}, sizes={sizes}, axis={axis})[{part}]") for part in (0, 1)]
        if b.chance(0.4):
            b.rng.shuffle(parts)
            return b.let(f"db.concat([{parts[0]}, {parts[1]}], {axis})", exact=True)
        return parts[1]
    if kind == "copy":
        layouts = [f"to(layout={name!r})" for name in ("NCHW", "NHWC") if x.ndim == 4]
        return b.let(f"{x}.{b.choose('clone()', 'contiguous()', *layouts)}", exact=True)
    return b.let(f"{x}{_along(axis, None) if kind == 'axis' and x.ndim < 5 else _index(b, x)}")


def views(b: Builder) -> None:
    """Add a chain of views and copies, and perhaps write or read through it."""
    x = _any(b)
    for _ in range(b.choose(1, 1, 2, 3)):
        x = _view(b, x) if x.ndim else x
    if b.chance(0.3) and b.is_writable(x):
        _assign(b, x, "")
    elif b.chance(0.4) and x.is_float:
        _arithmetic(b, x)


def _operand(b: Builder, shape: Shape, dtype: str) -> object:
    """Return a number or an array that broadcasts to `shape`."""
    if b.chance(0.25):
        if dtype == "bool":
            return b.choose(True, False)
        return b.choose(0, 1, 2, 3, *[0.5, -1.5] * ("float" in dtype))
    if b.chance(0.25):
        return b.weight(b.choose(shape, shape[-1:], shape[-1:], ()), dtype)
    return b.like(b.usually(shape, shape[1:]), dtype)


def _assign(b: Builder, x: Value, index: str, *, reads: bool = True) -> None:
    """Write `x[index]`. Unless `reads`, its old content plays no part."""
    shape, target = _shape_after(x, index), f"{x}{index}"
    source = _operand(b, shape, x.dtype)
    if x.dtype == "bool" or b.chance(0.35):
        if x.is_float and b.chance(0.15):
            source = b.like(shape, b.choose(*FLOATS[:2], "int32"))
        text = b.choose(f"{x}{index or '[...]'} = {source}", f"{target}.fill({source})")
        b.write(x, text, index=index, exact=True)
    elif reads and b.chance(0.6):
        b.write(x, f"{target} {b.choose('+=', '+=', '-=', '*=')} {source}", index=index)
    else:
        first = b.like(shape, x.dtype)
        calls = [f"{name}({first}, {source}" for name in ("add", "multiply", "maximum")]
        if x.is_float and shape and all(shape):
            calls += [f"activation({first}, 'relu'", f"softmax({first}", f"cumsum({first}, 0"]
            if len(shape) > 1 and b.chance(0.3):
                w = b.weight((shape[-1],) * 2, x.dtype, scale=0.25)
                calls = [f"linear({first}, {w}"]
            elif len(shape) == 4 and b.chance(0.4):
                w = b.weight((shape[1], shape[1], 1, 1), x.dtype, scale=0.25)
                calls = [f"conv2d({first}, {w}"]
        b.write(x, f"db.{b.choose(*calls)}, out={target})", index=index)


def _target(b: Builder) -> Value:
    found = b.find(lambda value: value.ndim and b.is_writable(value))
    return found or b.let(f"{b.floats()}.clone()", exact=True)


def write(b: Builder) -> None:
    """Overwrite a value or a part of it, perhaps after taking a copy."""
    x = _target(b)
    if b.chance(0.2):
        b.let(f"{x}.clone()", exact=True)
    for _ in range(b.choose(1, 1, 2)):
        _assign(b, x, _index(b, x) if b.chance(0.55) else "")


def overlapping_write(b: Builder) -> None:
    """Write a value from another view of its own memory."""
    x = _target(b)
    axis = b.rng.randrange(x.ndim)
    keys = b.choose(("1:", ":-1"), (":-1", "1:"), (":", "::-1"), ("::-1", ":"), (":", ":1"))
    index, source = _along(axis, keys[0]), f"{x}{_along(axis, keys[1])}"
    if x.ndim > 1 and x.shape[-1] == x.shape[-2] and b.chance(0.4):
        index, source = "[...]", f"{x}.permute{(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)}"
    if x.dtype == "bool" or b.chance(0.3):
        b.write(x, f"{x}{index} = {source}", index=index, exact=True)
        return
    forms = (
        f"{x}{index} += {source}",
        f"{x}{index} = {source} * 2",
        f"db.multiply({source}, 2, out={x}{index})",
    )
    b.write(x, b.choose(*forms[: 2 if keys[1] == ":1" else 3]), index=index)


def updates(b: Builder) -> None:
    """Write one view of an argument or of state several times, and read it in between."""
    x = b.declare(b.choose("argument", "state"), b.shape(), b.dtype)
    b.pool.append(x)
    index = _index(b, x) if b.chance(0.3) else ""
    for _ in range(b.choose(2, 2, 3)):
        _assign(b, x, b.usually(index, _index(b, x)))
        if b.chance(0.3):
            b.results.append(b.let(f"{x}{b.usually(index, _index(b, x))} * 2"))


def swap(b: Builder) -> None:
    """Exchange the contents of two values."""
    x = _target(b)
    y = b.like(x.shape, x.dtype, x)
    saved = b.let(f"{x}.clone()", exact=True)
    b.write(x, f"{x}[...] = {y}", exact=True)
    if b.is_writable(y):
        b.write(y, f"{y}[...] = {saved}", exact=True)


def state(b: Builder) -> None:
    """Update an array that the function closes over, and perhaps read it first."""
    x = _any(b)
    kept = b.declare("state", x.shape, x.dtype)
    b.pool.insert(b.choose(0, len(b.pool)), kept)
    if kept.is_float and b.chance(0.4):
        b.binary(x, "+", kept)
    if kept.is_float and b.chance(0.3):
        b.write(kept, f"{kept} += 0.25 * ({x} - {kept})")
    else:
        _assign(b, kept, _index(b, kept) if b.chance(0.5) else "")


def allocation(b: Builder) -> None:
    """Make a new array, and fill it in parts."""
    x = _any(b)
    axis, name = b.rng.randrange(x.ndim), b.choose("empty", "empty", "zeros", "full")
    size = x.shape[axis]
    shape = (*x.shape[:axis], 2 * size, *x.shape[axis + 1 :])
    rest = ", 1" * (name == "full") + f", dtype={x.dtype!r}"
    rest += ", layout='NHWC'" * (x.ndim == 4 and b.chance(0.5))
    y = b.let(f"db.{name}({shape}{rest})", exact=True, hidden=True)
    keys = b.rng.sample(b.choose((f":{size}", f"{size}:"), ("::2", "1::2")), 2)
    keys = keys[: b.choose(1, 2, 2) if name == "empty" else b.choose(0, 1, 1, 2)]
    for key in keys:
        _assign(b, y, _along(axis, key), reads=name != "empty")
    if name == "empty" and len(keys) == 1:
        b.let(f"{y}{_along(axis, keys[0])}")
    else:
        b.pool.append(y)


def _arithmetic(b: Builder, x: Value) -> Value:
    if b.chance(0.55):
        return b.binary(x, b.choose("+", "-", "*"), _operand(b, x.shape, x.dtype))
    if b.chance(0.4):
        forms = f"-{x}", f"abs({x})", f"db.clip({x}, -1, 1)"
        return b.let(b.choose(*forms), exact=True)
    forms = (
        f"db.{b.choose('sin', 'cos', 'erf')}({x})",
        f"db.{b.choose('sqrt', 'rsqrt', 'log', 'reciprocal')}(abs({x}) + 0.5)",
        f"db.exp(-abs({x}))",
        f"{b.choose(1, 0)} - {x}",
        f"{x} / {b.choose(1, 3)}",
    )
    return b.let(b.choose(*forms))


def arithmetic(b: Builder) -> None:
    """Add a short chain of elementwise operations."""
    x = b.floats()
    for _ in range(b.choose(1, 2, 3)):
        x = _arithmetic(b, x)


def constant(b: Builder) -> None:
    """Compute with weights or literals alone, and use the result."""
    x = b.floats()
    shape = b.choose(x.shape, x.shape[-1:])
    if b.chance(0.3):
        c = b.let(f"db.full({shape}, {b.choose(0, 1, 0.5)}, dtype={x.dtype!r})", exact=True)
    else:
        c = b.let(
            f"db.asarray({b.weight(shape, x.dtype)}, dtype={x.dtype!r})", exact=True, hidden=True
        )
        c = b.binary(c, b.choose("+", "*"), b.choose(0.5, 2))
    if b.chance(0.4):
        c = _arithmetic(b, c)
    b.binary(x, b.choose("+", "*"), c)


def repetition(b: Builder) -> None:
    """Compute an earlier expression again, perhaps after a write."""
    while not b.expressions:
        _arithmetic(b, b.floats())
    first, expression, exact = b.choose(*b.expressions[-3:])
    if b.chance(0.3):
        write(b)
    b.results += [first, b.let(expression, exact=exact)]


def reduction(b: Builder) -> None:
    """Add an operation along an axis."""
    x = b.floats(suits=lambda value: value.sample.size)
    axes = [axis for axis, size in enumerate(x.shape) if size]
    axis, keep = b.choose(*axes, axes[-1]), b.choose("", ", keepdims=True")
    if b.chance(0.2):
        b.let(f"db.{b.choose('max', 'min')}({x}, {axis}{keep})", exact=True)
    elif b.chance(0.3):
        b.let(f"db.{b.choose('softmax', 'softmax', 'cumsum')}({x}, {axis})")
    else:
        axis = b.choose(axis, axis, tuple(axes[-2:]), tuple(axes))
        y = b.let(f"db.{b.choose('sum', 'mean', 'mean', 'var')}({x}, {axis}{keep})")
        if keep and b.chance(0.5):
            b.binary(x, "-", y)


def decomposed_softmax(b: Builder) -> None:
    """Write out a softmax."""
    x = b.floats(2, 3, 4)
    if not x.shape[-2]:
        raise UnsuitableError("an empty axis has no maximum")
    axis = b.choose(-1, -1, 1, b.usually(-1, (-2, -1)))
    largest = b.let(f"db.max({x}, {b.usually(axis, -2)}, keepdims=True)", exact=True)
    shifted = b.binary(x, "-", largest)
    powers = b.let(f"db.exp({shifted})")
    total = f"db.{b.usually('sum', 'mean')}({powers}, {b.usually(axis, -2)}, keepdims=True)"
    if b.chance(0.3):
        b.binary(shifted, "-", b.let(f"db.log({total})"))
    else:
        b.binary(powers, "/", b.let(total))


def rearrangement(b: Builder) -> None:
    """Add a gather, a padding or a tiling."""
    x = b.find(lambda value: value.ndim and value.sample.size) or b.argument((4, 16))
    axis = b.rng.randrange(x.ndim)
    if b.chance(0.5):
        if b.chance(0.3):
            indices = f"[{x.shape[axis] - 1}, 0, -1], axis={axis}"
        else:
            name = b.weight((4,), "int64", values="index", scale=x.shape[axis])
            indices = f"{name}, axis={axis}, mode='clip'"
        b.let(f"db.take({x}, {indices})", exact=True)
    elif b.chance(0.75):
        mode = b.choose("", ", value=1", ", mode='edge'", ", mode='reflect'")
        b.let(f"db.pad({x}, {{{axis}: {b.choose(1, (0, 2), 0)}}}{mode})", exact=True)
    else:
        b.let(f"db.tile({x}, 2)", exact=True)


def cast(b: Builder) -> None:
    """Convert to another float type, and often back."""
    x = b.floats()
    y = b.let(f"{x}.to(dtype={b.choose(*FLOATS[:2], *FLOATS)!r})", exact=True)
    if b.chance(0.5):
        y = _arithmetic(b, y)
    if b.chance(0.7):
        b.let(f"{y}.to(dtype={x.dtype!r})", exact=True)


def selection(b: Builder) -> None:
    """Apply a discontinuous function to exact values."""
    x = _exact(b)
    if b.chance(0.6):
        mask = b.let(f"{x} {b.choose('>', '<=')} {b.choose(0, 0.3)}")
        if b.chance(0.3):
            mask = b.let(b.choose(f"~{mask}", f"{mask} & {b.like(x.shape, 'bool')}"))
        y = b.like(x.shape, x.dtype)
        forms = f"db.where({mask}, {y}, {b.choose(0, x)})", f"{mask}.to(dtype={x.dtype!r})"
        b.let(b.choose(forms[0], *forms), exact=True)
    elif x.shape[-1] and b.chance(0.6):
        forms = f"argmax({x}, -1)", f"max_argmax({x}, -1)[1]", f"topk({x}, 1)[0]", f"sort({x})[1]"
        b.let(f"db.{b.choose(*forms)}", exact=True)
    else:
        b.let(f"db.{b.choose('floor', 'round', 'sign')}({x})", exact=True)


def integers(b: Builder) -> None:
    """Compute with integers, which wrap round, and perhaps convert them to floats."""
    dtype = b.choose("int32", "int64", "uint8", "int8")
    is_cast = b.chance(0.5)
    x = b.let(f"{_exact(b)}.to(dtype={dtype!r})") if is_cast else b.argument(b.shape(), dtype)
    for _ in range(b.choose(1, 2, 3)):
        if b.chance(0.5):
            x = b.let(f"{x} {b.choose('* 50', '+ 120', '// 3', '% 5', '& 6')}")
        elif b.chance(0.7):
            x = b.binary(x, b.choose("+", "-", "*"), b.like(x.shape, x.dtype))
        else:
            x = b.let(b.choose(f"{x}.to(dtype='int8')", f"db.sum({x}, -1, keepdims=True)"))
    if b.chance(0.5):
        b.let(f"db.clip({x}, 0, 7).to(dtype={b.dtype!r})", exact=True)


STEPS = {
    views: 12,
    write: 9,
    overlapping_write: 4,
    updates: 4,
    swap: 1,
    state: 6,
    allocation: 5,
    arithmetic: 6,
    constant: 3,
    repetition: 7,
    reduction: 4,
    decomposed_softmax: 4,
    rearrangement: 3,
    cast: 3,
    selection: 3,
    integers: 2,
}
