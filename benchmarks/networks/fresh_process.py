"""A new process that compiles a network, and times its first call on each input.

The arguments are the network's name, the device, the file of a front end, and .npy files of images.
Each result goes to a file beside its input. It prints a JSON list: the time of day at the first
result, and then the seconds of each call.
"""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np

import dnnbind as db
from benchmarks.networks.front_ends import BY_SUFFIX

RESULT_SUFFIX = ".result.npy"


def main(name: str, device: str, network_file: str, *image_files: str) -> None:
    """Time from loading the network to the first finished result, and then each further call."""
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    db.configure(device=device)
    front_end = BY_SUFFIX[Path(network_file).suffix](name, Path(network_file))
    fast, seconds, finished = None, [], []
    for path in map(Path, image_files):
        x = front_end.tensor(np.load(path))
        db.synchronize()
        start = time.perf_counter()
        fast = front_end.load() if fast is None else fast
        y = fast(x)
        db.synchronize()
        seconds.append(time.perf_counter() - start)
        finished.append(time.time())
        np.save(path.with_suffix(RESULT_SUFFIX), db.asarray(y).numpy())
    print(json.dumps([finished[0], *seconds]))


if __name__ == "__main__":
    main(*sys.argv[1:])
