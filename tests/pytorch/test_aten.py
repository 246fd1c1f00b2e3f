"""The back end's table of operators, against eager PyTorch."""

import math
import random

import pytest
import torch
from torch.nn import functional as f

from dnnbind.integrations.torch._backend import lowering
from dnnbind.integrations.torch._backend.aten import ROWS
from tests.pytorch.checks import assert_like_eager, compiled, shares

aten = torch.ops.aten
UNARY = (
    "abs ceil cos cosh erf exp expm1 floor round sin sinh trunc neg sign atan asinh tanh sigmoid"
)
POSITIVE = "log log1p reciprocal rsqrt sqrt tan asin acos atanh"
ACTIVATIONS = "relu relu6 silu mish gelu hardsigmoid hardswish hardtanh elu selu softplus glu"
COMPARISONS = torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge
HOST_SCALAR = torch.tensor(1e5, dtype=torch.float64)


def assigned(x, i):
    y = x.clone()
    y[:, 1:3], y[0], y[..., ::2] = x[:, :2] * 2, i, 0.5
    y[1].zero_()
    return y, torch.empty_like(x).fill_(3), x.new_empty(2).copy_(i[:2]), x.clone().fill_(i[1])


def sdpa(x, **keywords):
    q = x.repeat(1, 1, 1, 4)[..., :16]
    return f.scaled_dot_product_attention(q, q.flip(2), q * 2, **keywords)


#: Each takes (2, 4, 6, 6) floats, and six int64 in [0, 4). dnnbind runs all of each.
FAMILIES = {
    "unary": lambda x, i: [getattr(torch, name)(x) for name in UNARY.split()],
    "positive": lambda x, i: [getattr(torch, n)(x.abs() / 9 + 0.1) for n in POSITIVE.split()],
    "of integers": lambda x, i: [i.sqrt(), (i + 1).acosh(), -i, ~i, i.sign(), i.floor(), i.relu()],
    "activations": lambda x, i: [getattr(f, name)(3 * x) for name in ACTIVATIONS.split()],
    "with parameters": lambda x, i: [
        *(f.gelu(x, approximate="tanh"), f.leaky_relu(x, 0.3), f.prelu(x, x[0, :, 0, 0])),
        *(x.clamp(-0.5), x.clamp(max=x[0]), x.clamp(1, -1), x.clamp_min(0), x.clamp_max(x[1])),
    ],
    "arithmetic": lambda x, i: [
        *(x + i, 2 - x, x.sub(x[0], alpha=3), x.add(2, alpha=3), x * i[0], x / 3, 3 / (i + 1)),
        *(x**2, 2**x, x.abs() ** x, i**2, x.maximum(i), x.minimum(x[0]), x.addcmul(x, x, value=2)),
        *(i * 0.5, i + True, (i > 1) + (i < 1), (i > 1) * (i < 3), (i > 1) * x, i.int() + i),
    ],
    "scalars": lambda x, i: [
        *(x / 64 * HOST_SCALAR / HOST_SCALAR**2, x / 64 + HOST_SCALAR / 8, x < HOST_SCALAR),
        torch.ops.prims.convert_element_type(x, torch.float64),
    ],
    "division": lambda x, i: [
        *((i - 2) // 3, (i - 2) % 3, (i - 2).fmod(2), (i - 3).div(2, rounding_mode="trunc")),
        *(x // 0.5, x % 2, x.fmod(x[0].abs() + 1), x.div(0.25, rounding_mode="trunc")),
    ],
    "logic": lambda x, i: [
        *(each(x, other) for each in COMPARISONS for other in (0.1, x[0])),
        *(i > 1.5, i == x.round(), i & 1, i | i[0], i ^ 3, (x / i).isinf(), x.log().isnan()),
        *(x.logical_and(i), x.logical_or(i), x.logical_xor(i), i.logical_not()),
        *(torch.where(x > 0, x, i), x.masked_fill(i > 1, -math.inf), i.masked_fill(i > 1, i[0])),
    ],
    "casts": lambda x, i: [
        *((9 * x).long(), (9 * x).to(torch.int8), x.bool(), x.double(), i.to(x.dtype)),
        *((i * 100 - 150).to(torch.uint8), (i * 2**31 + i).int(), (x > 0).int()),
    ],
    "views": lambda x, i: [
        each * 2
        for each in (
            *(x.transpose(1, 3).reshape(4, -1), x[0, 0].t(), x.permute(3, 0, 2, 1), x[:, -1, 1::2]),
            *(x[:1].squeeze(), x[:1].squeeze(0), x[:1, :1].squeeze((0, 1)), x[None].detach()),
            *(x.split(3, 1)[1], x.split([1, 5], -1)[0], x.unbind(2)[3], i.expand(2, 6), x[:, 4:]),
        )
    ],
    "joins": lambda x, i: [
        *(
            torch.cat([x, x[:1], x.new_zeros(0)]),
            torch.stack([x, -x], -1),
            torch.cat([i, x[0, 0, 0]]),
        ),
        *(x.repeat(2, 1, 1, 2, 1), x.flip(0, 3), x.roll((1, -8), (1, 2)), x.roll(5)),
        *(f.pixel_shuffle(x, 2), f.pixel_unshuffle(x, 3), x.tril(), x.triu(2)),
    ],
    "pads": lambda x, i: [
        *(f.pad(x, (1, -2, 0, 3), value=2), f.pad(i, (2, 0)), f.pad(x, (1, 2, 0, 1), "circular")),
        *(f.pad(y, (1, 2) * n, m) for y, n in ((x[0], 1), (x, 2), (x, 3)) for m in ("reflect",)),
    ],
    "assignments": assigned,
    "factories": lambda x, i: [
        *(torch.zeros_like(x), torch.ones_like(i), torch.full_like(i, 2.7), x.new_ones(3)),
        *(x.new_full((2,), 4), torch.full((2,), True, device=x.device), x.new_tensor([1, 2]) + 1),
        *(each(3, device=x.device) for each in (torch.zeros, torch.ones, torch.arange)),
        *(torch.arange(2, 5, device=x.device), torch.arange(1, -1, -0.3, device=x.device)),
    ],
    "sums": lambda x, i: [
        *(x.sum(), x.sum((1, -1), True), (x > 0).sum(1), x.mean(), x.mean(2, dtype=torch.float64)),
        *(i.prod(), x.prod(0), x.cumsum(-1), (i > 1).cumsum(0), x.var(1), x.std((0, 1), False)),
        *(torch.var_mean(x, 2, keepdim=True), x.norm(dim=1), f.normalize(x, 1)),
        torch._weight_norm(x, x[:, :1, :1, :1]),
    ],
    "extremes": lambda x, i: [
        *(x.max(), x.min(), x.amax((1, 2)), x.amin(0), x.max(1), x.argmax(), x.argmax(2, True)),
        *(x.topk(2, 1)[0], x.topk(3, largest=False)[0], i.any(), (x > 0).any(1), i.all(), x.all(0)),
        *(x.softmax(1), x.log_softmax(-1), x.softmax(0, torch.float32)),
        aten._safe_softmax(x.masked_fill(i > 1, -math.inf), 2),
    ],
    "gathers": lambda x, i: [
        *(
            f.embedding(i.view(2, 3), x[0, :, 0]),
            x.index_select(1, i.int()),
            x[:, i],
            x[..., i - 4],
        ),
        *(x[:, i, i[:, None]], x[:, i, :, i], x[i % 2, :, i], x.gather(1, i.view(1, 2, 3, 1))),
    ],
    "products": lambda x, i: [
        *(x @ x, x @ x[0, 0], x[0, 0] @ x[0, 0, 0], x[0, 0, 0] @ x[1, 0, 0]),
        *(f.linear(x, x[0, 0], x[1, 0, 0]), torch.baddbmm(x[0, 0], *x, beta=0.5, alpha=2)),
        torch.addmm(x[0, 0] * math.inf, x[0, 1], x[0, 2], beta=0),
    ],
    "convolutions": lambda x, i: [
        *(f.conv2d(x, x[:, :2, :3, :2], x[:, 0, 0, 0], 2, 1, groups=2), f.conv1d(x[0], x[1])),
        *(
            f.conv3d(x[:, None], x[:, None, :2, :2, :2]),
            f.conv2d(x, x[..., :2, :2], padding="same"),
        ),
        f.conv_transpose2d(x, x[0, :, None, :3, :3], None, 2, 1, 1),
    ],
    "norms": lambda x, i: [
        *(f.batch_norm(x, x[0, :, 0, 0], x[0, :, 0, 1].exp()), f.instance_norm(x)),
        *(f.layer_norm(x, (6, 6), x[0, 0], x[0, 1]), f.group_norm(x, 2), f.rms_norm(x, (6,))),
    ],
    "attention": lambda x, i: [
        *(sdpa(x), sdpa(x, is_causal=True, scale=0.1), sdpa(x, attn_mask=x[:, :1])),
        sdpa(x, attn_mask=(i >= i[:, None])),
    ],
    "pools": lambda x, i: [
        *(f.max_pool2d(x, 3, 2, 1, ceil_mode=True), f.max_pool1d(x[0], 2), f.avg_pool1d(x[0], 3)),
        *(f.avg_pool2d(x[0], 3, 1, 1, count_include_pad=False), f.max_pool3d(x[None], 2)),
        *(f.avg_pool3d(x[None].float(), 2), f.adaptive_avg_pool2d(x, (4, 1))),
        *(f.adaptive_avg_pool3d(x[None], 3), f.adaptive_avg_pool2d(x, 1)),
    ],
    "sampling": lambda x, i: [
        *(f.interpolate(x, 9, mode="bicubic"), f.interpolate(x, scale_factor=2)),
        f.grid_sample(x.float(), x[..., :2].float(), align_corners=True),
        f.grid_sample(x.float(), x[..., :2].float(), "bicubic", "border", False),
        *(f.pad(y, (1, 2) * n, "replicate") for y, n in ((x[0], 1), (x, 2), (x, 3))),
    ],
}
#: Variants of those operators that dnnbind lacks.
LEFT = {
    "indices": lambda x, i: f.max_pool2d(x, 2, return_indices=True),
    "statistics": lambda x, i: torch.native_layer_norm(x, (6,), None, None, 1e-5),
    "divisor": lambda x, i: f.avg_pool2d(x, 2, divisor_override=3),
    "softplus": lambda x, i: f.softplus(x, 2),
    "norm": lambda x, i: x.norm(3),
    "complex": lambda x, i: torch.view_as_real(torch.complex(x, x) * 2) + 1,
    "strides": lambda x, i: (x + 1).as_strided((3, 3), (1, 2), 4) * 2,
    "wrapping": lambda x, i: torch.full_like(i, -9, dtype=torch.uint8),
    "bits": lambda x, i: (x + 0).view(torch.int32) & 255,
}


def operands(device, dtype):
    x = torch.randn(2, 6, 6, 4).permute(0, 3, 1, 2)
    return x.to(device, dtype), torch.tensor([3, 0, 2, 2, 1, 0], device=device)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_operators(name, half, device, log):
    halves = random.Random(name).choice([torch.float16, torch.bfloat16])
    x, i = operands(device, halves if half else torch.float32)
    x = x.contiguous() if half else x
    assert_like_eager(compiled(FAMILIES[name], fullgraph=True)(x, i), FAMILIES[name](x, i))
    own, _, left = shares(log)
    assert own > 2
    assert not left or (name in ("scalars", "assignments") and x.is_cuda)  # scalars are on the CPU


@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_to_pytorch(name, device, log):
    x, i = operands(device, torch.float32)
    assert_like_eager(compiled(LEFT[name], fullgraph=True)(x, i), LEFT[name](x, i))
    assert shares(log)[2]


def test_each_function_of_the_table_is_tested(monkeypatch):
    used, lower = set(), lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda *a: used.add(a[0].target) or lower(*a))
    for family in FAMILIES.values():
        compiled(family)(*operands("cpu", torch.float32))
    tested = {ROWS[each].function for each in used & ROWS.keys()}
    missing = [str(name) for name, row in ROWS.items() if row.function not in tested]
    # PyTorch emits these only for a GPU.
    assert not [each for each in missing if not any(map(each.count, ("dnnbind", "_scaled", "rms")))]
