"""Time dnnbind beside PyTorch and SciPy, check the results, and print the ratios."""

import argparse
import functools
from pathlib import Path

import torch

import dnnbind as db
from benchmarks import (
    arrays,
    calls,
    chart,
    cpu,
    filters,
    frontend,
    heuristics,
    images,
    layers,
    norms,
    pooling,
    resizing,
    resnet,
    scaling,
    startup,
    training,
    transformer,
)
from benchmarks.measure import second_thread
from benchmarks.networks import suite as networks
from benchmarks.networks.front_ends import Onnx, Plain, Torch

GPU_SUITES = {
    "images": images.run,
    "filters": filters.run,
    "forward": layers.forward,
    "gradients": layers.gradients,
    "fused": layers.fused,
    "heuristics": heuristics.run,
    "calls": calls.run,
    "frontend": frontend.run,
    "strided": arrays.strided,
    "streaming": arrays.streaming,
    "concat": arrays.concat,
    "sort": arrays.sort,
    "pooling": pooling.run,
    "norms": norms.run,
    "resize": resizing.run,
    "linear": transformer.linear,
    "attention": transformer.attention,
    "loss": transformer.loss,
    "startup": startup.run,
    "prediction": resnet.first_prediction,
    "plain": resnet.plain,
    "sizes": resnet.sizes,
    "resnet": resnet.graphs,
    "networks": functools.partial(networks.run, Plain),
    "onnx": functools.partial(networks.run, Onnx),
    "backend": functools.partial(networks.run, Torch),
    "training": training.steps,
    "converted": training.layers,
}
SUITES = GPU_SUITES | {"cpu": cpu.run, "scaling": scaling.run}


def main() -> None:
    """Run the suites named on the command line, or all that this machine can."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--chart", type=Path, help="where to draw the suite 'images'")
    arguments = parser.parse_args()
    gpu = db.cuda_available() and torch.cuda.is_available()
    names = arguments.suites or (list(SUITES) if gpu else ["cpu", "scaling"])
    for name in names:
        if name not in SUITES:
            parser.error(f"no suite {name!r}; choose from {', '.join(SUITES)}")
        if name in GPU_SUITES and not gpu:
            parser.error(f"{name} needs a GPU and a CUDA build of PyTorch")
    print(f"dnnbind {db.__version__}, PyTorch {torch.__version__}")
    if gpu:
        print(f"{torch.cuda.get_device_name()}, cuDNN {db.bindings.cudnn.version()}")
    else:
        print("Without a GPU and a CUDA build of PyTorch, only the CPU is measured.")
    for name in names:
        with second_thread():
            rows = SUITES[name]()
        if name == "images" and arguments.chart:
            chart.draw(rows, torch.cuda.get_device_name(), arguments.chart)


if __name__ == "__main__":  # and not one of the processes that a suite starts
    main()
