"""Turn the output of a SqueezeDet-shaped detector into detections.

The input is synthetic: no network runs. It is noise, with a few boxes planted in it that several
neighbouring anchors report, as a real detector's would.
"""

import argparse
import sys

import numpy as np

import dnnbind as db

CLASSES = ("car", "pedestrian", "cyclist")
INPUT_SIZE, IMAGE_SIZE = (1248, 384), (1242, 375)
# Each of the grid's cells has an anchor of each of these widths and heights.
ROWS, COLUMNS = 24, 78
SHAPES = [(width, height) for width in (40, 100, 240) for height in (40, 90, 170)]
# A cell's 72 channels: class scores, then confidences, then deltas, each for all of its anchors.
CHANNELS = [len(SHAPES) * count for count in (len(CLASSES), 1, 4)]
# Class, then centre x, centre y, width and height in the image; the surest first.
PLANTED = [
    ("car", (300, 220, 230, 110)),
    ("cyclist", (700, 200, 70, 120)),
    ("pedestrian", (712, 196, 60, 130)),
    ("car", (1050, 240, 120, 80)),
]


def make_anchors() -> np.ndarray:
    """Return (ROWS * COLUMNS * 9, 4) anchors: centre and size in the network's input."""
    xs = np.arange(1, COLUMNS + 1) * INPUT_SIZE[0] / (COLUMNS + 1)
    ys = np.arange(1, ROWS + 1) * INPUT_SIZE[1] / (ROWS + 1)
    return np.array([(x, y, *shape) for y in ys for x in xs for shape in SHAPES], "float32")


def synthetic_output(anchors: np.ndarray) -> np.ndarray:
    """Return a (1, 72, ROWS, COLUMNS) output in which the nearest anchors report each box."""
    rng = np.random.default_rng(0)
    logits, confidence, delta = (rng.normal(size=(len(anchors), n)) for n in (len(CLASSES), 1, 4))
    confidence -= 6
    taken = np.zeros(len(anchors), bool)
    for rank, (name, box) in enumerate(PLANTED):
        x, y, width, height = np.multiply(box, np.tile(np.divide(INPUT_SIZE, IMAGE_SIZE), 2))
        offsets = ((x, y) - anchors[:, :2]) / anchors[:, 2:]
        exact = np.hstack([offsets, np.log((width, height) / anchors[:, 2:])])
        nearest = np.argsort(np.where(taken, np.inf, abs(exact).sum(1)))[:5]
        taken[nearest] = True
        delta[nearest] = exact[nearest]
        delta[nearest[1:]] += rng.normal(0, 0.03, (4, 4))  # the others are a little off
        confidence[nearest, 0] = 4 - rank / 2 - np.arange(5) / 2
        logits[nearest] = 8 * (np.array(CLASSES) == name)
    cells = np.hstack([part.reshape(ROWS * COLUMNS, -1) for part in (logits, confidence, delta)])
    return cells.T.reshape(1, -1, ROWS, COLUMNS).astype("float32", order="C")


def detect(output: db.Tensor, anchors: db.Tensor, top: int = 64) -> np.ndarray:
    """Return the detections. The data stays on the device until the last line."""
    parts = db.split(output, sizes=CHANNELS, axis=1)
    logits, confidence, delta = (part.nhwc().reshape(len(anchors), -1) for part in parts)

    objectness = 1 / (1 + np.e**-confidence)
    scores, classes = db.max_argmax(db.softmax(logits) * objectness, axis=1)
    corners = db.boxes.decode(delta, anchors, input_size=INPUT_SIZE, image_size=IMAGE_SIZE)

    def pick(indices: db.Tensor) -> list[db.Tensor]:
        return [db.take(each, indices, mode="clip") for each in (corners, classes, scores)]

    corners, classes, scores = pick(db.sort(scores, descending=True)[1][:top])
    return db.boxes.detections(*pick(db.boxes.nms(corners, scores, 0.4, classes=classes)))


def main(device: str | None) -> None:
    """Print what is found in a synthetic output."""
    db.configure(device=device)
    anchors = make_anchors()
    output = db.asarray(synthetic_output(anchors))
    found = detect(output, db.asarray(anchors))
    print(
        f"A synthetic {output.shape} output with {len(PLANTED)} planted boxes, on {output.device}:"
    )
    print("class        prob     x     y width height")
    for box, class_id, probability in found[found["prob"] > 0.4]:
        print(f"{CLASSES[class_id]:<11} {probability:.3f}", *(f"{value:5.0f}" for value in box))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    try:
        main(parser.parse_args().device)
    except (ValueError, db.DnnbindError) as error:
        sys.exit(f"{parser.prog}: {error}")
