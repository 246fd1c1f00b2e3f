"""Find the edges in a photo with a Laplacian filter."""

import argparse
import sys
from pathlib import Path

import dnnbind as db

# "Chelsea" by Stefan van der Walt, CC0, from scikit-image's data.
CAT = Path(__file__).with_name("cat.png")


def find_edges(image: Path, output: Path, device: str | None, engine: str) -> None:
    """Filter `image` on `device`, and save the result as `output`."""
    db.configure(device=device, engine=engine)
    pixels = db.image.imread(image, mode="RGB")
    x = db.Tensor.from_nhwc(pixels[None], dtype="float32")
    w = db.laplacian_filter()
    convolve = db.plan(db.conv2d, x, w, db.Conv2dParam(pad_h=1, pad_w=1))

    y = convolve(x, w)  # the first call also loads the kernel
    start = db.Event().record()
    convolve(x, w, out=y)
    milliseconds = start.elapsed_ms(db.Event().record())

    db.image.imwrite(output, y.to(dtype="uint8").nhwc()[0])  # rounds and saturates
    print(f"device: {x.device}\nengine: {convolve.engine}")
    print(f"time:   {milliseconds:.3f} ms for {x.w}x{x.h} pixels\nsaved:  {output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=CAT, help="default: a cat")
    parser.add_argument("-o", "--output", type=Path, default="edges.png", help="default: edges.png")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    engines = ("auto", "cudnn", "direct")
    parser.add_argument("--engine", choices=engines, default="auto", help="what a GPU runs")
    try:
        find_edges(**vars(parser.parse_args()))
    except (OSError, ValueError, db.DnnbindError) as error:
        sys.exit(f"{parser.prog}: {error}")
