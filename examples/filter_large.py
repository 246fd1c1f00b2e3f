"""Filter an image or a volume that is too large for one worker, in overlapping tiles.

It needs dask[distributed]. A .npy file is never in memory whole: each worker reads its own tiles,
so all must see that path, and the result is written as it arrives. Other formats are read and
written in one piece.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import distributed
import numpy as np
from numpy.lib.format import open_memmap

import dnnbind as db
from dnnbind import ndimage

# "Chelsea" by Stefan van der Walt, CC0, from scikit-image's data.
CAT = Path(__file__).with_name("cat.png")
RADIUS = 3
FILTERS = ("sharpen", "gaussian_filter", "gaussian_laplace", "uniform_filter", "laplace")


def unsharp_mask() -> np.ndarray:
    """Return the kernel for twice the image, less its Gaussian blur."""
    bell = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / 1.5) ** 2)
    kernel = -np.outer(bell, bell) / bell.sum() ** 2
    kernel[RADIUS, RADIUS] += 2
    return kernel


class Filter(NamedTuple):
    """One of `FILTERS`, along the first `rank` axes. A further axis holds the channels."""

    name: str
    rank: int
    sigma: float
    size: int

    @property
    def radius(self) -> int:
        """How far it reads beyond a tile."""
        if self.name.startswith("gaussian"):
            return int(4 * self.sigma + 0.5)
        return {"sharpen": RADIUS, "uniform_filter": self.size // 2}.get(self.name, 1)

    def apply(self, x: db.Tensor) -> db.Tensor:
        """Filter a tile, or a whole array. Derivatives are floats, as they may be negative."""
        axes, floats = range(self.rank), np.result_type(x.dtype, "float32")
        match self.name:
            case "sharpen" if self.rank == 2:
                return db.filter2d(x, unsharp_mask())
            case "sharpen":
                wide = x.to(dtype=floats)
                blur = ndimage.gaussian_filter(wide, 1.5, mode="mirror", radius=RADIUS, axes=axes)
                return (2 * wide - blur).to(dtype=x.dtype)
            case "gaussian_filter":
                return ndimage.gaussian_filter(x, self.sigma, axes=axes)
            case "uniform_filter":
                return ndimage.uniform_filter(x, self.size, axes=axes)
            case "gaussian_laplace":
                return ndimage.gaussian_laplace(x, self.sigma, floats, axes=axes)
            case _:
                return ndimage.laplace(x, floats, axes=axes)

    def on_host(self, values: np.ndarray, device: str | None = None) -> np.ndarray:
        """Like `apply`, for NumPy. On a worker, this uses that worker's GPU."""
        return self.apply(db.asarray(values, device=device)).numpy()


def read_tile(path: Path, block_info: dict) -> np.ndarray:
    """Return the part of a .npy file that Dask asks for."""
    box = tuple(slice(*ends) for ends in block_info[None]["array-location"])
    return np.array(open_memmap(path, "r")[box])


def open_tiles(path: Path | None, side: int, rank: int) -> da.Array:
    """Return an array as tiles that are not yet read. The default is a wall of cats."""
    if path is None and rank == 2:
        return da.tile(da.from_array(db.image.imread(CAT)), (10, 8, 1)).rechunk((side, side, -1))
    is_mapped = path is not None and path.suffix.lower() == ".npy"
    if rank == 3 and not is_mapped:
        raise ValueError("--volume takes a .npy file")
    pixels = open_memmap(path, "r") if is_mapped else db.image.imread(path)
    if pixels.ndim not in (rank, rank + 1):
        raise ValueError(f"{path} has shape {pixels.shape}, not {rank} axes and perhaps channels")
    chunks = da.core.normalize_chunks((*[side] * rank, -1)[: pixels.ndim], pixels.shape)
    if is_mapped:
        return da.map_blocks(read_tile, path.resolve(), chunks=chunks, dtype=pixels.dtype.name)
    return da.from_array(pixels, chunks)


def filter_tiles(tiles: da.Array, chosen: Filter, device: str | None) -> da.Array:
    """Give each tile its neighbours' edges. At the array's own, the filter makes the border."""
    # One element tells the result's dtype, and refuses now what every worker would.
    sample = chosen.on_host(np.zeros((1,) * tiles.ndim, tiles.dtype), "cpu")
    depth = {axis: chosen.radius for axis in range(chosen.rank) if tiles.numblocks[axis] > 1}
    return tiles.map_overlap(
        chosen.on_host, depth, boundary="none", device=device, meta=np.empty(0, sample.dtype)
    )


def check_output(tiles: da.Array, output: Path) -> None:
    """Fail before the work, if one pixel of the result could not be saved there."""
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        if output.suffix.lower() != ".npy":
            pixel = np.zeros((1, 1, *tiles.shape[2:]), tiles.dtype)
            db.image.imwrite(Path(folder, output.name), pixel)


def save(client: distributed.Client, tiles: da.Array, output: Path) -> None:
    """Compute the tiles into a new file, which takes the place of `output` once it is whole."""
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        draft = Path(folder, "result.npy")
        result = open_memmap(draft, "w+", tiles.dtype, tiles.shape)
        boxes = da.core.slices_from_chunks(tiles.chunks)
        places = dict(zip(client.compute(list(tiles.to_delayed().flat)), boxes, strict=True))
        for future in distributed.as_completed(places):
            result[places.pop(future)] = future.result()
        if output.suffix.lower() == ".npy":
            result.flush()
            draft.replace(output)
        else:
            db.image.imwrite(output, result)


def main(
    image: Path | None,
    output: Path | None,
    chosen: Filter,
    tile: int | None,
    scheduler: str | None,
    device: str | None,
) -> None:
    """Filter `image` on the scheduler's workers, or on two of this machine's own."""
    is_volume = chosen.rank == 3
    tile = (256 if is_volume else 1024) if tile is None else tile
    output = output or Path("sharp.npy" if is_volume else "sharp.png")
    if tile <= chosen.radius:
        raise ValueError(f"--tile must be more than {chosen.radius}, not {tile}")
    if is_volume and output.suffix.lower() != ".npy":
        raise ValueError(f"a volume is saved as .npy, not as {output}")
    tiles = filter_tiles(open_tiles(image, tile, chosen.rank), chosen, device)
    check_output(tiles, output)
    local = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(scheduler, **({} if scheduler else local)) as client:
        save(client, tiles, output)
        print(f"scheduler: {client.scheduler.address}")
    size = "x".join(map(str, tiles.shape[: chosen.rank][::-1]))
    print(
        f"tiles:     {math.prod(tiles.numblocks)}, for {size} {'voxels' if is_volume else 'pixels'}"
    )
    print(f"saved:     {output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="default: a wall of cats")
    parser.add_argument("-o", "--output", type=Path, help="default: sharp.png, or sharp.npy")
    parser.add_argument("--volume", action="store_true", help="filter along three axes, not two")
    parser.add_argument("--filter", choices=FILTERS, default="sharpen", help="default: sharpen")
    parser.add_argument("--sigma", type=float, default=2, help="of a Gaussian; default: 2")
    parser.add_argument("--size", type=int, default=3, help="of uniform_filter; default: 3")
    parser.add_argument("--tile", type=int, help="a tile's side; default: 1024, or 256 in a volume")
    parser.add_argument("--scheduler", help="such as tcp://host:8786; default: a local cluster")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    given = parser.parse_args()
    chosen = Filter(given.filter, 2 + given.volume, given.sigma, given.size)
    try:
        main(given.image, given.output, chosen, given.tile, given.scheduler, given.device)
    except (OSError, EOFError, OverflowError, TypeError, ValueError, db.DnnbindError) as error:
        sys.exit(f"{parser.prog}: {error}")
