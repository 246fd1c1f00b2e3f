"""Sharpen an image that is too large for one worker, in overlapping tiles. Needs dask[distributed].

A .npy file is never in memory whole: each worker reads its own tiles, so all must see that path,
and the result is written as it arrives. Other formats are read and written in one piece.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import dask.array as da
import distributed
import numpy as np
from numpy.lib.format import open_memmap

import dnnbind as db

# "Chelsea" by Stefan van der Walt, CC0, from scikit-image's data.
CAT = Path(__file__).with_name("cat.png")
RADIUS = 3


def unsharp_mask() -> np.ndarray:
    """Return the kernel for twice the image, less its Gaussian blur."""
    bell = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / 1.5) ** 2)
    kernel = -np.outer(bell, bell) / bell.sum() ** 2
    kernel[RADIUS, RADIUS] += 2
    return kernel


def sharpen(pixels: np.ndarray, device: str | None = None) -> np.ndarray:
    """Filter a tile, or a whole image. On a worker, this uses that worker's GPU."""
    return db.filter2d(db.asarray(pixels, device=device), unsharp_mask()).numpy()


def read_tile(path: Path, block_info: dict) -> np.ndarray:
    """Return the part of a .npy file that Dask asks for."""
    box = tuple(slice(*ends) for ends in block_info[None]["array-location"])
    return np.array(open_memmap(path, "r")[box])


def open_tiles(path: Path | None, side: int) -> da.Array:
    """Return an image as tiles that are not yet read. The default is a wall of cats."""
    if path is None:
        return da.tile(da.from_array(db.image.imread(CAT)), (10, 8, 1)).rechunk((side, side, -1))
    is_mapped = path.suffix.lower() == ".npy"
    pixels = open_memmap(path, "r") if is_mapped else db.image.imread(path)
    with db.options(device="cpu"):  # refuse now what every worker would
        db.plan(db.filter2d, db.TensorSpec(pixels.shape, pixels.dtype), unsharp_mask())
    chunks = da.core.normalize_chunks((side, side, -1)[: pixels.ndim], pixels.shape)
    if is_mapped:
        return da.map_blocks(read_tile, path.resolve(), chunks=chunks, dtype=pixels.dtype.name)
    return da.from_array(pixels, chunks)


def sharpen_tiles(tiles: da.Array, device: str | None) -> da.Array:
    """Give each tile its neighbours' edges. At the image's own, `filter2d` makes the border."""
    depth = {axis: RADIUS for axis in (0, 1) if tiles.numblocks[axis] > 1}
    return tiles.map_overlap(
        sharpen, depth, boundary="none", device=device, meta=np.empty(0, tiles.dtype)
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
    image: Path | None, output: Path, tile: int, scheduler: str | None, device: str | None
) -> None:
    """Sharpen `image` on the scheduler's workers, or on two of this machine's own."""
    if tile <= RADIUS:
        raise ValueError(f"--tile must be more than {RADIUS}, not {tile}")
    tiles = sharpen_tiles(open_tiles(image, tile), device)
    check_output(tiles, output)
    local = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(scheduler, **({} if scheduler else local)) as client:
        save(client, tiles, output)
        print(f"scheduler: {client.scheduler.address}")
    height, width = tiles.shape[:2]
    print(f"tiles:     {math.prod(tiles.numblocks)}, for {width}x{height} pixels")
    print(f"saved:     {output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="default: a wall of cats")
    parser.add_argument("-o", "--output", type=Path, default="sharp.png", help="default: sharp.png")
    parser.add_argument("--tile", type=int, default=1024, help="a tile's side; default: 1024")
    parser.add_argument("--scheduler", help="such as tcp://host:8786; default: a local cluster")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    try:
        main(**vars(parser.parse_args()))
    except (OSError, EOFError, TypeError, ValueError, db.DnnbindError) as error:
        sys.exit(f"{parser.prog}: {error}")
