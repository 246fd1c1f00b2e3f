"""GPU time of image filters."""

import functools

import torch

import dnnbind as db
from benchmarks.measure import (
    capture,
    gpu_microseconds,
    heading,
    line,
    planned,
    pytorch,
    queued_microseconds,
    verdict,
)

EIGHT_K = 4320, 7680
SIZES = (480, 640), (1080, 1920), (2160, 3840), EIGHT_K, (13662, 24288)
_REPEATS = 3

#: A label, then the microseconds of dnnbind, PyTorch and a copy.
Row = tuple[str, float, float, float]


def run() -> list[Row]:
    """Time filters of an 8K RGB image, then the Laplacian at other sizes."""
    pixels = _pixels(EIGHT_K)
    heading("7680x4320 RGB (µs)", "dnnbind", "PyTorch", "a copy", "ratio")
    rows = [_laplacian(pixels.float()), _laplacian_of_bytes(pixels)]
    rows += [_per_channel(pixels.float(), taps) for taps in (3, 5, 7)]
    rows.append(_per_channel(pixels, 3))
    verdict("Laplacian, float32", rows[0][2] / rows[0][1], 12)
    verdict("Laplacian, uint8", rows[1][2] / rows[1][1], 32)
    verdict("each channel, against PyTorch", min(row[2] / row[1] for row in rows[2:5]), 1)
    _beside_cupy(pixels.float(), [row[1] for row in rows[2:5]])
    _sizes()
    return rows


def _pixels(size: tuple[int, int]) -> torch.Tensor:
    return torch.randint(256, (*size, 3), dtype=torch.uint8, device="cuda")


def _batch(image: torch.Tensor) -> torch.Tensor:
    return image[None].permute(0, 3, 1, 2)


def _convolve(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """Filter with a border of zeros, which is PyTorch's only one without a further pass."""
    floats = x if x.is_floating_point() else x.to(w.dtype)
    y = torch.conv2d(floats, w, padding=w.shape[2] // 2, groups=3 // w.shape[1])
    return y if x.is_floating_point() else y.round_().clamp_(0, 255).to(x.dtype)


def _exact(image: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    with torch.backends.cudnn.flags(enabled=False):
        x = _batch(image.double() if image.is_floating_point() else image)
        return _convolve(x, w.double())[0].permute(1, 2, 0)


def _row(label: str, ours: torch.cuda.CUDAGraph, image: torch.Tensor, w: torch.Tensor) -> Row:
    """PyTorch gets the better of its modes and layouts, and the conversion for free."""
    spare, peers = torch.empty_like(image), []
    for order in (torch.channels_last, torch.contiguous_format):
        operands = [each.clone(memory_format=order) for each in (_batch(image), w)]
        peers += pytorch(functools.partial(_convolve, *operands))
        peers[-1].memory = operands
    graphs = [ours, capture(lambda: spare.copy_(image)), *peers]
    own, copy, *theirs = gpu_microseconds(graphs, _REPEATS)
    line(label, own, min(theirs), copy, min(theirs) / own)
    return label, own, min(theirs), copy


def _filter(image: torch.Tensor, kernel: torch.Tensor, w: torch.Tensor) -> torch.cuda.CUDAGraph:
    arrays = {"image": image, "kernel": kernel}
    return planned(db.filter2d, arrays, _exact(image, w), border="constant")


def _laplacian(image: torch.Tensor) -> Row:
    w = torch.from_dlpack(db.laplacian_filter())
    ours = planned(db.conv2d, {"x": _batch(image), "w": w}, _batch(_exact(image, w)), padding=1)
    return _row("Laplacian, float32", ours, image, w)


def _laplacian_of_bytes(image: torch.Tensor) -> Row:
    w = torch.from_dlpack(db.laplacian_filter())
    return _row("Laplacian, uint8", _filter(image, w, w), image, w)


def _per_channel(image: torch.Tensor, taps: int) -> Row:
    # Sums of sixty-fourths are exact, so that bytes round as the reference does.
    kernel = torch.randint(1, 12, (taps, taps), device="cuda") / 64
    w, dtype = kernel.repeat(3, 1, 1, 1), str(image.dtype).removeprefix("torch.")
    return _row(f"{taps}x{taps} on each channel, {dtype}", _filter(image, kernel, w), image, w)


def _beside_cupy(image: torch.Tensor, with_zeros: list[float]) -> None:
    try:
        import cupy  # noqa: PLC0415
        from cupyx.scipy import ndimage  # noqa: PLC0415
    except ImportError:
        print("  cupyx.scipy.ndimage is not measured without CuPy")
        return
    heading("Each channel, float32, mirrored border (µs)", "dnnbind", "zeros", "cupyx", "ratio")
    x, ratios = cupy.from_dlpack(image), []
    for taps, zeros in zip((3, 5, 7), with_zeros, strict=True):
        kernel = cupy.random.rand(taps, taps, dtype="float32")
        ours, theirs = cupy.empty_like(x), cupy.empty_like(x)
        works = [
            functools.partial(db.filter2d, x, kernel, out=ours),
            functools.partial(ndimage.correlate, x, kernel[..., None], theirs, "mirror"),
        ]
        own, peer = queued_microseconds(works, 10, _REPEATS)
        if not cupy.allclose(ours, theirs, rtol=2e-5):
            raise SystemExit("wrong result: cupyx disagrees")
        ratios.append(peer / own)
        line(f"{taps}x{taps}", own, zeros, peer, ratios[-1])
    verdict("each channel, against cupyx", min(ratios), 1)


def _sizes() -> None:
    heading("Laplacian by size (µs; ps a pixel)", "float32", "", "uint8", "")
    w, costs = torch.from_dlpack(db.laplacian_filter()), []
    for size in SIZES:
        pixels = _pixels(size)
        times = [_checked_in_a_corner(image, w) for image in (pixels.float(), pixels)]
        costs.append([time * 1e6 / size[0] / size[1] for time in times])
        line(f"{size[1]}x{size[0]}", times[0], costs[-1][0], times[1], costs[-1][1])
    verdict(
        "a pixel at 8K, against one at ten times that",
        min(a / b for a, b in zip(*costs[-2:], strict=True)),
        0.98,
    )


def _checked_in_a_corner(image: torch.Tensor, w: torch.Tensor) -> float:
    out = torch.empty_like(image)
    work = functools.partial(db.filter2d, image, w, border="constant", out=out)
    (time,) = gpu_microseconds([capture(work)], _REPEATS)
    if not torch.equal(out[-99:, -99:].double(), _exact(image[-100:, -100:], w)[1:, 1:].double()):
        raise SystemExit("wrong result in the last corner")
    return time
