"""Steps that write the patterns of networks, which the passes rewrite, and near misses of them."""

from __future__ import annotations

import math

from tools.random_programs.activations import activate, activation_name, decomposed_activation, same
from tools.random_programs.arrays import rearrangement, reduction, views, write
from tools.random_programs.builder import Builder, UnsuitableError, Value
from tools.random_programs.epilogues import add_residual, epilogue, per_channel, rescale, vector

# Convolutions


def _convolve(b: Builder, x: Value, kind: str, filters: int | None = None) -> Value:
    channels, rank = x.shape[1], x.ndim - 2
    filters = channels if kind == "depthwise" else filters or b.choose(8, 8, 16)
    groups = {"depthwise": channels, "grouped": 2 - channels % 2}.get(kind, 1)
    taps, window = {
        "1x1": (1, ""),
        "strided": (3, ", stride=2, padding=1"),
        "patchify": (2, ", stride=2"),
        "unpadded": (3, ""),
        "transposed": (2, ", stride=2"),
    }.get(kind, (3, ", padding=1"))
    if kind != "transposed" and min(x.shape[2:]) < taps and "padding" not in window:
        taps = 1
    name, shape = f"conv{rank}d", (filters, channels // groups)
    if kind == "transposed":
        groups = b.choose(1, 1, 2 - channels % 2)
        name, shape = "conv_transpose", (channels, filters // groups)
    spread = round((channels // groups * taps**rank) ** -0.5, 2)
    w = b.weight((*shape, *[taps] * rank), x.dtype, scale=spread)
    window += f", groups={groups}" * (groups > 1) + ", flip=True" * b.chance(0.04)
    window += b.options(0.4, bias=lambda: vector(b, x, (filters,)))
    if kind in ("1x1", "3x3", "depthwise", "grouped"):
        shape = (x.shape[0], filters, *x.shape[2:])
        window += b.options(0.08, residual=lambda: b.like(shape, x.dtype))
    window += b.options(0.12, activation=lambda: activation_name(b))
    return b.let(f"db.{name}({x}, {w}{window})")


def _image(b: Builder) -> Value:
    return b.floats(4, suits=lambda value: value.shape[1] in (3, 8, 16))


def convolution(b: Builder) -> None:
    """Add a convolution and its epilogue, perhaps after a padding or a scale."""
    x = b.floats(3) if b.chance(0.1) else _image(b)
    kinds = ("1x1", "3x3", "depthwise") * 2 + ("grouped", "strided", "patchify", "transposed")
    kind = b.choose(*kinds)
    if b.chance(0.2):
        widths = {axis: b.choose(1, 1, (0, 1)) for axis in range(b.usually(2, 1), x.ndim)}
        mode = b.usually("", ", value=1", ", mode='edge'")
        x, kind = b.let(f"db.pad({x}, {widths}{mode})", exact=True), b.choose("unpadded", kind)
    elif b.chance(0.1):
        x = rescale(b, x, 1)
    epilogue(b, _convolve(b, x, kind), 1)


def convolution_chain(b: Builder) -> None:
    """Add two convolutions, whose layout may be changed, and other work on what lies between."""
    b.prefer("float16", channels_last=False)
    x = _convolve(b, _image(b), b.choose("1x1", "3x3", "patchify"), 8)
    if b.chance(0.25):
        x = b.let(b.choose(f"{x}.contiguous()", *[f"{x}.to(layout='NHWC')"] * 3))
    elif b.chance(0.75):
        b.choose(views, views, write, reduction, rearrangement, resampling, group_norm)(b)
        x = _image(b)
    y = _convolve(b, x, b.choose("1x1", "1x1", "3x3", "transposed"), 8)
    b.choose(views, views, reduction, lambda b: epilogue(b, y, 1))(b)


def patch_embedding(b: Builder) -> None:
    """Add a convolution of few channels and large disjoint windows, and make tokens of it."""
    x = b.argument((2, 3, 16, b.usually(16, 19)))
    w = b.weight((8, 3, 8, 8), x.dtype, scale=0.07)
    bias = b.options(0.6, bias=lambda: vector(b, x, (8,)))
    y = b.let(f"db.conv2d({x}, {w}, stride={b.usually(8, 4)}{bias})")
    if b.chance(0.5):
        epilogue(b, b.let(f"{y}.reshape(2, 8, -1).permute(0, 2, 1)"), -1)
    else:
        epilogue(b, y, 1)


def squeeze_and_excite(b: Builder) -> None:
    """Gate the channels of an image, and convolve it."""
    b.prefer("float16", channels_last=True)
    x = _image(b)
    if b.chance(0.6):
        gate = b.argument(b.usually((*x.shape[:2], 1, 1), (x.shape[0], 1, *x.shape[2:])), x.dtype)
    else:
        forms = f"db.mean({x}, (2, 3), keepdims=True)", f"db.adaptive_avg_pool({x}, 1)"
        gate = _convolve(b, b.let(b.choose(*forms)), "1x1", x.shape[1])
        gate = b.let(f"db.activation({gate}, {b.choose('sigmoid', 'hardsigmoid')!r})")
    y = _convolve(b, b.binary(x, b.usually("*", "+"), gate), b.usually("1x1", "3x3"))
    if b.chance(0.5):
        epilogue(b, y, 1)


def concatenation(b: Builder) -> None:
    """Join the results of several producers."""
    x = _image(b) if b.chance(0.7) else b.floats(2, 3)
    axis = 1 if x.ndim == 4 else -1
    producers = [lambda: x, lambda: activate(b, x), lambda: b.like(x.shape, x.dtype)]
    if b.chance(0.25):
        axis = b.rng.randrange(x.ndim)
    elif x.ndim == 4:
        producers += [lambda: _convolve(b, x, b.choose("1x1", "3x3"), 8)] * 4
        producers.append(lambda: b.let(f"db.max_pool({x}, 3, stride=1, padding=1)", exact=True))
    else:
        producers += [lambda: _project(b, x, 8)] * 3
    parts = [b.choose(*producers)() for _ in range(b.choose(2, 2, 3))]
    if b.chance(0.1):
        parts.append(parts[0])
    y = b.let(f"db.concat([{', '.join(map(str, parts))}], {axis})", exact=True)
    if b.chance(0.2):
        b.let(f"db.concat([{y}, {b.choose(*producers)()}], {axis})", exact=True)
    elif b.chance(0.3):
        epilogue(b, y, axis)


def resampling(b: Builder) -> None:
    """Add a pooling, a resizing or a filter."""
    x = b.floats(4, suits=lambda value: min(value.shape[2:]) > 1)
    if b.chance(0.3):
        y = b.let(f"db.max_pool({x}, {b.choose('2', '3, stride=2, padding=1')})", exact=True)
    else:
        forms = (
            f"db.avg_pool({x}, 2)",
            f"db.adaptive_avg_pool({x}, {b.choose(1, 2)})",
            f"db.resize({x}, (8, 8), mode={b.choose('nearest', 'linear')!r})",
            f"db.ndimage.gaussian_filter({x}, 0.5, axes=(1, 3))",
            f"db.ndimage.convolve({x}, {x}[0, 0, :2, :2], axes=(2, 3))",
        )
        y = b.let(b.choose(*forms))
    if b.chance(0.4):
        epilogue(b, y, 1)


# Products


def _project(b: Builder, x: Value, outputs: int, has_bias: bool | None = None) -> Value:
    inputs = x.shape[-1]
    spread = round(inputs**-0.5, 2)
    has_bias = b.chance(0.5) if has_bias is None else has_bias
    bias = f", bias={b.weight((outputs,), x.dtype)}" if has_bias else ""
    if b.chance(0.6):
        w = b.weight((outputs, inputs), x.dtype, scale=spread)
        shape = (*x.shape[:-1], outputs)
        rest = b.options(
            0.1, residual=lambda: b.like(shape, x.dtype), activation=lambda: activation_name(b)
        )
        return b.let(f"db.linear({x}, {w}{bias}{rest})")
    if b.chance(0.4):
        w = b.weight((outputs, inputs), x.dtype, scale=spread) + ".T"
    else:
        w = b.weight((inputs, outputs), x.dtype, scale=spread)
    if has_bias and b.chance(0.1):  # that of a product may vary by row too
        bias = f", bias={b.weight((x.shape[-2], b.choose(1, outputs)), x.dtype)}"
    rest = bias + b.options(0.15, alpha=lambda: 0.5)
    return b.let(f"db.matmul({x}, {w}{rest})" if rest else f"{x} @ {w}")


def _rows(b: Builder) -> Value:
    return b.floats(2, 3, 3, 4, suits=lambda value: 4 <= value.shape[-1] <= 32)


def linear(b: Builder) -> None:
    """Add a linear layer and its epilogue."""
    epilogue(b, _project(b, _rows(b), b.choose(8, 16)), -1)


def few_rows(b: Builder) -> None:
    """Add layers that treat each row alone, and read only some rows of the result."""
    if not (x := _rows(b)).sample.size:
        raise UnsuitableError("an empty array has no rows to pick")
    for _ in range(b.choose(1, 2, 3)):
        if b.chance(0.5):
            x = _project(b, x, b.choose(8, 16))
        elif b.chance(0.5):
            x = b.let(f"db.layer_norm({x}, axis={b.usually(-1, 0, -2)})")
        else:
            x = add_residual(b, x)
    keys = "0", "-1:", ":, 0", "..., -1, :", "..., 2:0:-1, :", "..., 1:2, ::2", "..., 0"
    for _ in range(b.usually(1, 2)):
        view = b.usually(f"{x}", f"{x}.T", f"{x}.reshape(-1, {x.shape[-1]})")
        b.results.append(b.let(f"db.sin({view}[{b.choose(*keys)}])"))


def siblings(b: Builder) -> None:
    """Add several linear layers or convolutions of one input."""
    b.freeze |= b.chance(0.7)  # only constant weights are joined
    is_image, has_bias = b.chance(0.15), b.chance(0.5)
    x = _image(b) if is_image else b.floats(2, 3, suits=lambda value: value.shape[-1] in (8, 16))
    ys = []
    for _ in range(b.choose(2, 2, 3)):
        if is_image:
            ys.append(_convolve(b, x, b.usually("1x1", "3x3")))
        else:
            ys.append(_project(b, x, b.usually(16, 8, 5), b.usually(has_bias, not has_bias)))
    if ys[0].shape == ys[1].shape and b.chance(0.6):
        b.binary(activate(b, ys[0]) if b.chance(0.4) else ys[0], "*", ys[1])
        ys = ys[2:]
    for y in ys:
        reader = b.choose("db.softmax({})", "db.sin({})", "{}[..., ::2] * 2", "{}.reshape(-1) + 1")
        b.results.append(b.let(reader.format(y)) if b.chance(0.8) else y)


def gated_linear(b: Builder) -> None:
    """Add a linear layer whose one half gates the other."""
    y = _project(b, _rows(b), 32)
    keys = b.rng.sample(b.usually((":16", "16:"), ("::2", "1::2"), (":16", "8:24")), 2)
    gate, values = (b.let(f"{y}[..., {key}]") for key in keys)
    b.binary(activate(b, gate), b.usually("*", "+"), values)


def accumulation(b: Builder) -> None:
    """Add a product to what its `out` holds."""
    x = _rows(b)
    out = b.like((*x.shape[:-1], 16), x.dtype)
    if not b.is_writable(out):
        out = b.let(f"{out}.clone()", exact=True)
    w = b.weight((x.shape[-1], 16), x.dtype, scale=0.25)
    b.write(out, f"db.matmul({x}, {w}, beta={b.choose(1, 1, 0.5, 0)}, out={out})")
    if b.chance(0.5):
        epilogue(b, out, -1)


def attention(b: Builder) -> None:
    """Add attention, most often written out."""
    if b.chance(0.3):
        packed = b.argument((2, 8, 3, 2, 8))
        q, k, v = (b.let(f"{packed}[:, :, {part}].permute(0, 2, 1, 3)") for part in range(3))
    else:
        q = b.floats(3, 4, 4, 4, suits=lambda value: value.shape[-1] in (8, 16))
        shape = (*q.shape[:-2], b.choose(q.shape[-2], 8), q.shape[-1])
        shape = b.usually(shape, (1, *shape[1:]))
        k = b.like(shape, q.dtype, q)
        v = b.like(b.usually(shape, shape[-2:], (2, *shape)), q.dtype, q)
    rows = (q.shape[-2], k.shape[-2])
    shape = b.choose(rows, (q.shape[0], *[1] * (q.ndim - 2), rows[1]))
    role = b.choose("argument", "weight")
    if q.ndim == v.ndim == 4 and q.shape[0] == k.shape[0] and b.chance(0.15):
        mask = b.options(0.4, mask=lambda: b.declare(role, shape, "bool", values="mask"))
        b.let(f"db.attention({q}, {k}, {v}{mask or b.choose('', ', causal=True')})")
        return
    place, scale = b.choose("q", "k", "alpha", *["scores"] * 3), b.choose(0.25, 0.125)
    q = b.binary(q, "*", scale) if place == "q" else q
    k = b.binary(k, "*", scale) if place == "k" else k
    keys = f"{k}.permute{(*range(k.ndim - 2), k.ndim - 1, k.ndim - 2)}"
    scores = b.let(
        f"db.matmul({q}, {keys}, alpha={scale})" if place == "alpha" else f"{q} @ {keys}"
    )
    if place == "scores":
        scores = b.binary(scores, *b.choose(("*", scale), ("/", 1 / scale)))
    low = b.usually(b.choose(-math.inf, -1e4), -2.0)
    if b.chance(0.35):
        details = b.choose({"values": "additive mask", "scale": low}, {})
        scores = b.binary(scores, "+", b.declare(role, shape, q.dtype, **details), hidden=True)
    elif b.chance(0.5):
        keep = b.declare(role, shape, "bool", values="mask")
        forms = f"{keep}, {scores}, float('{low}')", f"~{keep}, float('{low}'), {scores}"
        scores = b.let(f"db.where({b.choose(*forms)})", hidden=True)
    if b.chance(0.07):  # a scale after the mask scales that too
        scores = b.binary(scores, "*", 0.5, hidden=True)
    if b.chance(0.05):
        b.results.append(scores)
    near_miss = b.usually("", ", -2", ", log=True") if scores in b.pool else ""
    if b.chance(0.15):
        wide = b.let(f"db.softmax({scores}.to(dtype='float32'){near_miss})")
        weights = b.let(f"{wide}.to(dtype={q.dtype!r})")
    else:
        weights = b.let(f"db.softmax({scores}{near_miss})")
    if b.chance(0.25):
        weights = b.let(f"db.where(db.isnan({weights}), {b.usually(0.0, 0.5)}, {weights})")
    b.binary(weights, "@", v)


# Norms


def norm(b: Builder) -> None:
    """Add a layer norm or an RMS norm, most often of a sum."""
    x = term = _rows(b)
    if b.chance(0.75):
        x = add_residual(b, x)
        if b.chance(0.5):
            b.results.append(x)
    axes = b.choose((x.ndim - 1,), (x.ndim - 1,), (1,), b.usually((1,), (x.ndim - 2, x.ndim - 1)))
    shape = tuple(x.shape[axis] for axis in axes)
    name = b.choose("layer_norm", "layer_norm", "rms_norm")
    rest = b.options(0.7, scale=lambda: vector(b, x, shape))
    rest += b.options(0.7 * (name == "layer_norm"), bias=lambda: vector(b, x, shape))
    if term.shape == x.shape and b.is_writable(term) and b.chance(0.15):
        y = b.write(term, f"db.{name}({x}, axis={axes}{rest}, out={term})")
    else:
        y = b.let(f"db.{name}({x}, axis={axes}{rest})")
    if b.chance(0.25):
        epilogue(b, y, axes[-1])


def group_norm(b: Builder) -> None:
    """Add a group norm and an activation."""
    x = _image(b)
    shape = x.shape[1:2]
    if x.sample.size and b.chance(0.4):  # as exporters spell it
        groups = math.gcd(4, *shape)
        rest = b.options(0.3, scale=lambda: vector(b, x, (groups,)))
        y = b.let(f"db.group_norm({x}.reshape({x.shape[0]}, {groups}, -1), {groups}{rest})")
        seen = b.usually(x.shape, (x.shape[0], 1, -1), (-1, *x.shape[2:]))
        y = b.let(f"{y}.reshape({seen})", exact=True)
        epilogue(b, y, 1)
        return
    rest = b.options(0.7, scale=lambda: vector(b, x, shape), bias=lambda: vector(b, x, shape))
    rest += b.options(0.1, activation=lambda: activation_name(b))
    y = b.let(f"db.group_norm({x}, {b.choose(math.gcd(4, *shape), *shape)}{rest})")
    activate(b, y) if b.chance(0.7) else epilogue(b, y, 1)


def decomposed_norm(b: Builder) -> None:
    """Write out a layer norm or an RMS norm."""
    x = _rows(b)
    if b.chance(0.2):
        x = add_residual(b, x)
    axis = b.choose(-1, -1, -1, 1)

    def mean(value: Value) -> Value:
        name = b.usually("mean", "sum") if value is not x else "mean"
        other = axis if value.ndim == 2 and not value.shape[0] else -2  # an empty axis has no mean
        return b.let(f"db.{name}({value}, {b.usually(axis, other)}, keepdims=True)")

    centred = b.binary(x, "-", mean(x)) if b.chance(0.6) else x
    if b.chance(0.15):
        var = b.let(f"db.var({x}, {axis}, keepdims=True{b.usually('', ', ddof=1')})")
    else:
        base = b.usually(centred, x)
        var = mean(b.let(b.choose(f"{base} * {base}", f"{base} ** 2")))
    var = b.binary(var, "+", b.choose(1e-5, 1e-6, 0.1))
    forms = ("/", f"db.sqrt({var})"), ("*", f"db.rsqrt({var})"), ("*", f"1 / db.sqrt({var})")
    symbol, root = b.choose(*forms)
    y = b.binary(same(b, centred), symbol, b.let(root))
    for symbol in b.choose("", "*", "*+", "*+", "+*"):
        y = b.binary(y, symbol, per_channel(b, y, axis))


STEPS = {
    convolution: 13,
    convolution_chain: 6,
    patch_embedding: 2,
    linear: 8,
    few_rows: 4,
    squeeze_and_excite: 5,
    concatenation: 5,
    resampling: 3,
    siblings: 7,
    gated_linear: 2,
    accumulation: 2,
    attention: 5,
    norm: 5,
    group_norm: 3,
    decomposed_norm: 6,
    decomposed_activation: 4,
}
