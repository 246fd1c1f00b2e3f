"""One convolution by hand, through cuDNN's classic descriptors, as C++ code does it."""

import sys

import numpy as np

import dnnbind as db
from dnnbind.bindings import cuda, cudnn


def main() -> None:
    """Sum each 3x3 window of a 4x4 image."""
    image = np.arange(1, 17, dtype="float32").reshape(1, 1, 4, 4)
    taps = np.ones((1, 1, 3, 3), "float32")

    # Each of these is released when it goes out of scope, or earlier by close() or `with`.
    handle = cudnn.Handle()
    xd = cudnn.TensorDescriptor(image.shape, "float32", "NCHW")
    wd = cudnn.FilterDescriptor(taps.shape, "float32", "NCHW")
    cd = cudnn.ConvolutionDescriptor(padding=(0, 0), stride=(1, 1))
    yd = cudnn.TensorDescriptor(cd.output_shape(xd, wd), "float32", "NCHW")

    x, w, y = cuda.malloc(xd.nbytes), cuda.malloc(wd.nbytes), cuda.malloc(yd.nbytes)
    cuda.memcpy(x, image, x.nbytes, cuda.CopyKind.H2D)
    cuda.memcpy(w, taps, w.nbytes, cuda.CopyKind.H2D)

    best = cudnn.find_forward_algorithms(handle, xd, wd, cd, yd)[0]
    workspace = cuda.malloc(best.workspace_bytes)
    cudnn.convolution_forward(
        handle, xd, x, wd, w, cd, yd, y, algorithm=best.algorithm, workspace=workspace
    )

    result = np.empty(yd.shape, "float32")
    cuda.memcpy(result, y, y.nbytes, cuda.CopyKind.D2H)
    print(f"cuDNN {cudnn.version()}, {best.algorithm.name}, {best.time_ms:.3f} ms")
    print(result[0, 0].round(3))  # the fastest algorithm may be an FFT, which is not exact


if __name__ == "__main__":
    try:
        main()
    except db.DnnbindError as error:
        sys.exit(f"descriptors.py needs a GPU and cuDNN: {error}")
