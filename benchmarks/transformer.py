"""`linear`, `attention` and `cross_entropy`, on float16, beside PyTorch."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

import dnnbind as db
from benchmarks.cases import Case, normal, table
from benchmarks.measure import verdict

aten = torch.ops.aten
#: Rows, inputs and outputs. The first has a target.
_LAYERS = (
    (6304, 768, 3072),
    (197, 768, 3072),
    (1500, 384, 1536),
    (100_352, 96, 384),
    (4096, 1024, 4096),
    (4096, 4096, 11_008),
)
_HEADS = ((32, 12, 197, 64), False), ((1, 6, 1500, 64), False), ((4, 16, 4096, 128), True)


def linear() -> None:
    """Time dense layers with and without an activation."""
    verdict("the first", table("linear", linear_cases())[0].speedup, 1.25)


def attention() -> None:
    """Time attention, and its gradient."""
    verdict("the worst", min(each.speedup for each in table("attention", attention_cases())), 0.97)


def loss() -> None:
    """Time the cross-entropy, and its gradient."""
    table("cross_entropy", loss_cases())


def linear_cases() -> Iterator[Case]:
    """Yield each layer with a bias and GELU, and two with a bias alone."""
    for activation, layers in (("gelu", _LAYERS), (None, _LAYERS[:2])):
        after = functional.gelu if activation else lambda y: y
        for m, k, n in layers:
            yield Case(
                f"{m}x{k}x{n} {activation or ''}",
                lambda m=m, k=k, n=n: [normal((m, k)), normal((n, k)) / k**0.5, normal((n,))],
                lambda x, w, b, name=activation: db.linear(x, w, bias=b, activation=name),
                lambda x, w, b, after=after: after(functional.linear(x, w, b)),
            )


def attention_cases() -> Iterator[Case]:
    """Yield each shape's forward pass and gradient."""
    for shape, causal in _HEADS:
        label = f"{'x'.join(map(str, shape))}{' causal' * causal}"
        yield Case(
            label,
            lambda shape=shape: [normal(shape) for _ in range(3)],
            functools.partial(db.attention, causal=causal),
            functools.partial(functional.scaled_dot_product_attention, is_causal=causal),
        )
        yield Case(
            f"{label}, gradient",
            functools.partial(_gradient_operands, shape, causal),
            functools.partial(db.attention_backward, causal=causal),
            functools.partial(_their_gradient, causal),
            lambda *_: [torch.zeros((), dtype=torch.int64, device="cuda")],
        )


def _gradient_operands(shape: tuple[int, ...], causal: bool) -> list[torch.Tensor]:
    dy, *inputs = (normal(shape) for _ in range(4))
    kept = db.attention(*inputs, causal=causal, return_stats=True)
    return [dy, *inputs, *map(torch.from_dlpack, kept)]


def _their_gradient(causal: bool, dy: torch.Tensor, *operands: torch.Tensor) -> Any:
    """Call the kernel that autograd would. Only the reference, in float64, goes through that."""
    *inputs, y, stats, seed = operands
    if dy.dtype == torch.float64:
        leaves = [each.requires_grad_() for each in inputs]
        exact = functional.scaled_dot_product_attention(*leaves, is_causal=causal)
        return torch.autograd.grad(exact, leaves, dy)
    rest = seed, seed, None, None, None, y.shape[2], y.shape[2], 0.0, causal
    return aten._scaled_dot_product_cudnn_attention_backward(dy, *inputs, y, stats, *rest)


def loss_cases() -> Iterator[Case]:
    """Yield few classes and many."""
    for shape in ((4096, 50_257), (16_384, 1000), (8, 21, 512, 512), (4_000_000, 2)):
        own, label = (shape[0], *shape[2:]), "x".join(map(str, shape))

        def operands(shape: tuple[int, ...] = shape, own: tuple[int, ...] = own) -> list[Any]:
            return [normal(shape), torch.randint(shape[1], own, device="cuda")]

        theirs = functools.partial(functional.cross_entropy, reduction="none")
        yield Case(label, operands, db.cross_entropy, theirs)
        yield Case(
            f"{label}, gradient",
            lambda operands=operands, own=own: [normal(own), *operands()],
            db.cross_entropy_backward,
            _their_loss_gradient,
            lambda dy, logits, labels: [logits.log_softmax(1), dy.new_zeros(())],
        )


def _their_loss_gradient(dy: Any, logits: Any, labels: Any, logs: Any, weight: Any) -> Any:
    backward = aten.nll_loss_backward if logs.ndim == 2 else aten.nll_loss2d_backward
    dlogs = backward(dy, logs, labels, None, 0, -100, weight)
    return torch._log_softmax_backward_data(dlogs, logs, 1, logs.dtype)
