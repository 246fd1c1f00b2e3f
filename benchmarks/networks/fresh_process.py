"""A process without PyTorch that compiles a network, and times its first call on each input.

The arguments are the network's name, the device, an .npz file of weights, and .npy files of NHWC
images. Each result goes to a file beside its input, and the seconds are printed as a JSON list.
"""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np

import dnnbind as db
from benchmarks.networks.plain import NETWORKS

RESULT_SUFFIX = ".result.npy"


def main(name: str, device: str, weights_file: str, *image_files: str) -> None:
    """Time from weights on the device to each finished result."""
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    db.configure(device=device)
    with np.load(weights_file) as arrays:
        weights = {key: db.asarray(w) for key, w in arrays.items()}
    fast, seconds = None, []
    for path in map(Path, image_files):
        x = db.Tensor.from_nhwc(np.load(path))
        db.synchronize()
        start = time.perf_counter()
        if fast is None:
            fast = db.compile(NETWORKS[name].bind(weights), freeze=True)
        y = fast(x)
        db.synchronize()
        seconds.append(time.perf_counter() - start)
        np.save(path.with_suffix(RESULT_SUFFIX), y.numpy())
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
