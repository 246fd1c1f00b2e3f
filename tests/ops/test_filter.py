"""`filter2d`, beside OpenCV and SciPy."""

import functools
import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import dnnbind as db
from tests.helpers.support import DTYPES, ROOT, any_out, any_view, assert_same, numpy_dtype

pytestmark = pytest.mark.usefixtures("device")

PIXELS = ("uint8", "uint16", "int16", "float32", "float64")
# Each border's name in SciPy and in OpenCV.
BORDERS = {
    "constant": ("constant", cv2.BORDER_CONSTANT),
    "replicate": ("nearest", cv2.BORDER_REPLICATE),
    "reflect": ("reflect", cv2.BORDER_REFLECT),
    "reflect101": ("mirror", cv2.BORDER_REFLECT_101),
    "wrap": ("wrap", cv2.BORDER_WRAP),
}


@functools.cache
def photo(dtype="uint8", name="examples/cat.png"):
    """Return a photo that spans its dtype's range."""
    pixels = np.asarray(Image.open(ROOT / name).convert("RGB"), "float64")
    scaled = {"uint8": pixels, "uint16": pixels * 257, "int16": pixels * 257 - 32768}
    return scaled.get(dtype, pixels / 255).astype(dtype)


def sharpener(shape, seed=0):
    """Return a kernel without symmetry that takes some pixels out of their range."""
    kernel = np.random.default_rng(seed).normal(0, 1, shape)
    return (kernel - kernel.mean() + 1.4 / np.prod(shape[-3:])).astype("float32")


def by_scipy(image, kernel, border="reflect101", value=0):
    if kernel.ndim == 4:
        planes = np.atleast_3d(image).transpose(2, 0, 1)
        each = functools.partial(by_scipy, border=border, value=value)
        sums = (sum(map(each, planes, row)) for row in kernel)
        return np.dstack(list(sums))
    weights = kernel.astype("float64").reshape(kernel.shape + (1,) * (image.ndim - 2))
    return ndimage.correlate(image.astype("float64"), weights, mode=BORDERS[border][0], cval=value)


def bell(rows, columns):
    """Return a Gaussian whose every entry is rounded by itself."""
    y, x = np.ogrid[-2.9 : 3.3 : rows * 1j, -3.1 : 2.6 : columns * 1j]
    kernel = np.exp(-(x**2 + y**2) / 2)
    return kernel / kernel.sum()


def by_opencv(image, kernel, border):
    """OpenCV's filter2D cannot wrap, so it gets the border from copyMakeBorder."""
    (height, width), (rows, columns) = image.shape[:2], kernel.shape
    padded = cv2.copyMakeBorder(image, rows, rows, columns, columns, BORDERS[border][1])
    return cv2.filter2D(padded, -1, kernel)[rows : rows + height, columns : columns + width]


def assert_filtered(result, exact, dtype, image, kernel):
    """An integer must be the nearest one, up to what the sums can be off by."""
    actual = np.asarray(result)
    assert (actual.shape, actual.dtype) == (exact.shape, dtype)
    slack = 1e-14 if image.dtype == dtype == "float64" else 1e-6
    slack *= np.abs(image.astype("float64")).max() * np.abs(kernel.astype("float64")).sum()
    if actual.dtype.kind in "iu":
        exact, slack = exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), slack + 0.5
    np.testing.assert_allclose(actual, exact, rtol=0, atol=slack)


@pytest.mark.parametrize("shape", [(3, 3), (4, 6), (1, 7), (2, 1)])
@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("dtype", PIXELS)
def test_a_photo_agrees_with_scipy_and_opencv(dtype, border, shape):
    image, kernel = photo(dtype), sharpener(shape)
    result = db.filter2d(image, kernel, border=border).numpy()
    assert_filtered(result, by_scipy(image, kernel, border), dtype, image, kernel)
    atol = 1e-4 if "float" in dtype else 1
    np.testing.assert_allclose(result * 1.0, by_opencv(image, kernel, border), rtol=0, atol=atol)


@pytest.mark.parametrize("border", [b for b in BORDERS if b != "wrap"])
def test_whole_numbers_equal_opencvs_own_borders(border):
    image, kernel = photo(name="docs/edges.png")[..., 0], np.arange(-9.0, 11).reshape(4, 5)
    expected = cv2.filter2D(image, cv2.CV_16S, kernel, borderType=BORDERS[border][1])
    assert_same(db.filter2d(image, kernel, border=border, dtype="int16"), expected)


@pytest.mark.parametrize("size", [(1, 1), (1, 4), (2, 1), (2, 3), (5, 4)])
@pytest.mark.parametrize("border", BORDERS)
def test_an_image_may_be_smaller_than_the_kernel(border, size):
    image, kernel = photo("float32")[90:, 150:][: size[0], : size[1]].copy(), sharpener((9, 12))
    result = db.filter2d(image, kernel, border=border)
    np.testing.assert_allclose(result, by_opencv(image, kernel, border), rtol=0, atol=1e-4)
    mode = {"replicate": "edge", "reflect": "symmetric", "reflect101": "reflect"}.get(
        border, border
    )
    exact = by_scipy(np.pad(image, [(9, 9), (9, 9), (0, 0)], mode), kernel)[9:-9, 9:-9]
    assert_filtered(result, exact, "float32", image, kernel)


@pytest.mark.parametrize("shape", [(23, 23), (1, 101), (75, 2)])
@pytest.mark.parametrize("border", ["constant", "reflect"])
def test_large_kernels(border, shape):
    image, kernel = photo()[:120, :131], sharpener(shape)
    exact = by_scipy(image, kernel, border)
    assert_filtered(db.filter2d(image, kernel, border=border), exact, "uint8", image, kernel)


@pytest.mark.parametrize("seed", range(40))
def test_any_strides_channels_and_out(seed):
    rng = np.random.default_rng(seed)
    dtype, border = PIXELS[seed % 5], list(BORDERS)[seed // 5 % 5]
    value = rng.choice([0, -2.5, 300]) if seed < 25 else rng.choice([-2.5, 300])
    border = border if seed < 25 else "constant"
    channels = [(), (1,), (2,), (3,), (4,), (5,), (16,), (21,)][rng.integers(8)]
    image = rng.integers(0, 250, (*rng.integers(6, 70, 2), *channels)).astype(dtype)
    mixing = (int(rng.choice([1, 2, 3, 11])), *(channels or (1,))) if seed % 3 == 0 else ()
    kernel = sharpener((*mixing, *rng.integers(1, 6, 2)), seed)
    exact = by_scipy(image, kernel, border, value)
    exact = exact[..., 0] if mixing[:1] == (1,) and not channels else exact
    stored = str(rng.choice([dtype, "float32", "uint8", "int16"]))
    out = any_out(rng, exact.shape, stored) if seed % 2 else None
    views = any_view(rng, image), any_view(rng, kernel)
    result = db.filter2d(*views, border=border, value=value, dtype=stored, out=out)
    assert out is None or result is out
    assert_filtered(result, exact, stored, image, kernel)


def test_the_laplacian_mixes_channels():
    kernel = db.laplacian_filter()
    exact = by_scipy(photo(), kernel.numpy(), "constant")
    assert_same(db.filter2d(photo(), kernel, border="constant"), exact.clip(0, 255).astype("uint8"))


@pytest.mark.parametrize("seed", range(12))
def test_bytes_with_whole_weights(seed):
    """A GPU takes four bytes at a time if every weight is an int8, and rows begin anywhere."""
    rng, channels, border = np.random.default_rng(seed), seed % 4 + 1, [*BORDERS][seed % 5]
    image = db.asarray(rng.integers(256, size=(40, 99, channels), dtype="uint8"))[:, seed % 3 :]
    kernel = rng.integers(-128, 128, (rng.integers(1, 4), channels, *rng.integers(1, 5, 2))) * 1.0
    for last in 127, -128, 128, -129, 0.5:
        kernel[-1, -1, -1, -1] = last
        result = db.filter2d(image, kernel, border=border, dtype="float32")
        assert_same(result, by_scipy(image.numpy(), kernel, border).astype("float32"))


def test_a_roi_ends_at_its_own_edges_and_may_be_its_own_out():
    frame, kernel = db.Mat(300, 451, 3, step=1400), sharpener((5, 5))
    frame.read(photo())
    expected = photo().copy()
    expected[50:150, 7:210] = db.filter2d(photo()[50:150, 7:210].copy(), kernel)
    roi = frame.roi(50, 100, 7, 203)
    assert db.filter2d(roi, kernel, out=roi) is roi
    assert_same(frame, expected)


@pytest.mark.parametrize("kernel", [sharpener((7, 5)), bell(21, 9)], ids=["dense", "separable"])
def test_a_crop_gives_the_same_bits(kernel):
    image = np.tile(photo("float32"), (2, 2, 1))
    whole, part = db.filter2d(image, kernel), db.filter2d(image[33:200, 101:322], kernel)
    assert_same(part[10:-10, 4:-4], whole[43:190, 105:318])


@pytest.mark.parametrize("seed", range(15))
def test_a_separable_kernel(seed):
    rng, dtype, border = np.random.default_rng(seed), PIXELS[seed % 5], [*BORDERS][seed // 3]
    sizes = [(8, 8), (9, 31), (50, 6), (5, 300)][seed % 4]
    kernel = np.outer(*(rng.normal(1, 2, n) / n for n in sizes))
    image = photo(dtype)[:170, :160, 0] if seed % 2 else photo(dtype)[:170, :160]
    image, value = np.tile(image, (7, 6)) if seed == 1 else image, 0.75 * image.max()
    result = db.filter2d(any_view(rng, image), any_view(rng, kernel), border=border, value=value)
    assert_filtered(result, by_scipy(image, kernel, border, value), dtype, image, kernel)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("flaw", [0, 1e-3, np.nan])
def test_only_a_separable_kernel_is_factored(flaw, dtype):
    """The answer to an impulse is the kernel itself, unless that was replaced by its factors."""
    kernel, impulse = bell(15, 21).astype(dtype), np.zeros((15, 21), dtype)
    kernel[0, 1] *= 1 + flaw
    impulse[7, 10] = 1
    answer = db.filter2d(impulse, kernel, border="constant").numpy()[::-1, ::-1]
    if np.isnan(flaw):
        assert np.isnan(answer).all()
    else:
        assert np.array_equal(answer, kernel) == bool(flaw)
        np.testing.assert_allclose(answer, kernel, rtol=64 * np.finfo(dtype).eps)


@pytest.mark.parametrize("scale", [1, 1e-30])
def test_factors_do_not_overflow_where_the_kernel_does_not(scale):
    image, kernel = np.full((20, 30), -3.3e38, "float32"), scale * bell(15, 21)
    np.testing.assert_allclose(db.filter2d(image, kernel), image * scale, rtol=2e-6)


def test_exact_factors_leave_ties_as_they_are():
    row = np.array([3, 1, 6, 7, 9, 5, 0, -1, 2])
    kernel = np.outer(row[::-1] * 5, row * 3) / 2**14
    exact = by_scipy(photo(), kernel)
    assert (exact % 1 == 0.5).any()
    assert_same(db.filter2d(photo(), kernel, dtype="float32"), exact.astype("float32"))


def test_a_plan_looks_at_each_calls_kernel():
    image, plan = photo("float32")[:50], db.plan(db.filter2d, photo("float32")[:50], bell(9, 9))
    for kernel in bell(9, 9), np.eye(9), np.zeros((9, 9)), np.ones((9, 9)):
        assert_filtered(plan(image, kernel), by_scipy(image, kernel), "float32", image, kernel)


def test_a_list_is_float64_for_such_an_image():
    assert db.filter2d(np.ones((1, 1)), [[0.1]]).item() == 0.1
    assert db.filter2d(np.ones((1, 1), "float32"), [[0.1]], dtype="float64").item() == np.float32(
        0.1
    )


def test_ties_round_to_even_and_nan_gives_zero():
    image = np.array([[1, 3, 5, -3, 600, np.nan, np.inf, -1e9]], "float32")
    assert db.filter2d(image, [[0.5]], dtype="uint8").tolist() == [[0, 2, 2, 0, 255, 0, 255, 0]]
    signed = [[0, 2, 2, -2, 300, 0, 32767, -32768]]
    assert db.filter2d(image, [[0.5]], dtype="int16").tolist() == signed


@pytest.mark.parametrize("shape", [(3, 3), (23, 23)])
def test_a_nan_reaches_only_the_windows_that_hold_it(shape):
    image = np.ones((60, 70), "float32")
    image[30, 30] = np.nan
    result = db.filter2d(image, np.ones(shape)).numpy()
    assert np.isnan(result).sum() == np.prod(shape)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_and_the_result_have_any_dtype(dtype):
    image, kernel = np.array([[1, 2, 4]], "uint8"), np.array([[1, 0, 1]]).astype(numpy_dtype(dtype))
    result = db.filter2d(image, kernel, dtype=None if dtype == "bool" else dtype)
    assert result.numpy().astype("float64").tolist() == [[4, 5, 4]]
    assert result.dtype.name == dtype.replace("bool", "uint8")


def test_a_list_does_not_take_the_images_dtype():
    image, kernel = db.asarray(np.array([[10, 20, 40]], "uint8")), [[-0.5, 0, 1]]
    planned = db.plan(db.filter2d, image, kernel, border="replicate")
    assert planned(image, kernel).tolist() == [[15, 35, 30]]
    assert planned.engine.startswith("direct" if image.is_gpu else "host")
    assert planned.out_shape == (1, 3)


def test_the_result_has_the_images_shape_and_order():
    box = np.ones((3, 3))
    assert db.filter2d(db.Mat(4, 5), box).shape == (4, 5, 1)
    assert db.filter2d(np.ones((4, 5), "uint8"), np.ones((2, 1, 3, 3))).shape == (4, 5, 2)
    assert db.filter2d(db.zeros((3, 4, 5)).permute(1, 2, 0), box).strides == (5, 1, 20)
    for shape in [(0, 5), (4, 0, 3), (4, 5, 0)]:
        assert db.filter2d(np.ones(shape, "uint8"), box).shape == shape
    nothing = np.ones((1, 2, 0), "uint8"), np.ones((1, 0, 3, 3))
    assert db.filter2d(*nothing).tolist() == [[[0], [0]]]


def test_filter2d_can_be_captured():
    kernel = db.asarray(sharpener((3, 3)))
    graph = db.capture(lambda image: db.filter2d(image, kernel), np.zeros_like(photo()))
    assert_same(graph(photo()), db.filter2d(photo(), kernel))


@pytest.mark.parametrize(
    ("image", "kernel", "keywords", "error", "words"),
    [
        ((4,), (3, 3), {}, ValueError, r"\(H, W\)"),
        ((1, 4, 4, 3), (3, 3), {}, ValueError, "conv2d"),
        ((4, 4), (3,), {}, ValueError, r"\(1, S\)"),
        ((4, 4), (0, 3), {}, ValueError, "at least one"),
        ((4, 4, 3), (3, 1, 3, 3), {}, ValueError, "has 3 channels"),
        ((4, 4), (3, 3), {"border": "mirror"}, ValueError, "reflect101"),
        ((4, 4), (3, 3), {"value": (1, 2, 3)}, TypeError, "value"),
        ((4, 4), (3, 3), {"dtype": "bool"}, TypeError, "bool"),
        ((4, 4), (3, 3), {"out": np.ones((4, 5), "uint8")}, ValueError, "shape"),
    ],
)
def test_bad_arguments(image, kernel, keywords, error, words):
    with pytest.raises(error, match=words):
        db.filter2d(np.ones(image, "uint8"), np.ones(kernel), **keywords)


def test_bad_dtypes():
    with pytest.raises(TypeError, match=r"int32.*float32"):
        db.filter2d(np.ones((4, 4), "int32"), [[1]])
    with pytest.raises(TypeError, match="complex"):
        db.filter2d(np.ones((4, 4), "uint8"), np.ones((1, 1), complex))


@pytest.mark.parametrize("kernel", [(5, 5), (3, 3, 5, 5)])
def test_the_cpu_works_in_little_memory(kernel):
    image = db.zeros((2000, 3000, 3), dtype="uint8", device="cpu")
    tracemalloc.start()
    db.filter2d(image, np.ones(kernel))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * image.nbytes
