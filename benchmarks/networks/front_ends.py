"""The ways into dnnbind's compiler that are timed: a function, an ONNX file, and PyTorch.

This file imports PyTorch only where it must, so that `fresh_process` can start without it.
"""

import copy
import logging.handlers
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import dnnbind as db
from benchmarks.networks.plain import NETWORKS


class Plain:
    """`compile` of a plain function, with its weights on the device. Images are float16 NHWC."""

    suffix = ".npz"

    def __init__(self, name: str, path: Path) -> None:
        with np.load(path) as arrays:
            self._weights = {key: db.asarray(w) for key, w in arrays.items()}
        self._name = name

    @staticmethod
    def save(name: str, module: Any, path: Path) -> None:
        """Store a module's weights."""
        from benchmarks.networks.modules import weights_of  # noqa: PLC0415

        np.savez(path, **{key: w.cpu() for key, w in weights_of(module).items()})

    @staticmethod
    def tensor(images: np.ndarray) -> db.Tensor:
        """Return (N, C, H, W) images on the device, as the network takes them."""
        return db.Tensor.from_nhwc(np.ascontiguousarray(np.moveaxis(images, 1, 3)))

    def load(self) -> Callable[[db.Tensor], db.Tensor]:
        """Return the network. The time to the first result begins here."""
        self._compiled = db.compile(NETWORKS[self._name].bind(self._weights), freeze=True)
        return self._compiled

    def explain(self, x: db.Tensor) -> str:
        """Return the compiler's table."""
        return self._compiled.explain(x)


class Onnx:
    """A float32 file from PyTorch's exporter, loaded for float16. Images are float32 NCHW."""

    suffix = ".onnx"

    def __init__(self, name: str, path: Path) -> None:
        self._path = path

    @staticmethod
    def save(name: str, module: Any, path: Path, dynamo: bool = True) -> None:
        """Export a module with an open batch, and with open sides if it takes any size."""
        import torch  # noqa: PLC0415

        module = copy.deepcopy(module).to(
            "cpu", torch.float32, memory_format=torch.contiguous_format
        )
        size = module.patch_embed.img_size[0] if hasattr(module, "patch_embed") else 64
        axes = (0, 2, 3) if NETWORKS[name].takes_any_size else (0,)
        if dynamo:
            options = {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)]}
        else:
            options = {"dynamic_axes": {"x": {i: f"size{i}" for i in axes}}, "opset_version": 17}
        example = (torch.zeros(2, 3, size, size),)
        torch.onnx.export(
            module, example, path, input_names=["x"], dynamo=dynamo, verbose=False, **options
        )

    @staticmethod
    def tensor(images: np.ndarray) -> db.Tensor:
        """Return (N, C, H, W) images on the device, as the network takes them."""
        return db.asarray(np.ascontiguousarray(images, "float32"))

    def load(self) -> Callable[[db.Tensor], db.Tensor]:
        """Return the network. The time to the first result begins here, before the import."""
        model = self._model = db.onnx.load(self._path, dtype="float16")
        return lambda x: model(x)[0]

    def explain(self, x: db.Tensor) -> str:
        """Return the compiler's table."""
        return self._model.explain(x)


class Torch:
    """``torch.compile`` with dnnbind's back end, on the module and images that Inductor gets."""

    suffix = ".pt"

    def __init__(self, name: str, path: Path) -> None:
        import torch._inductor.config  # noqa: PLC0415 - Inductor's time leaves its import out too

        torch.set_grad_enabled(False)
        self._module = torch.load(path, weights_only=False)

    @staticmethod
    def save(name: str, module: Any, path: Path) -> None:
        """Store a module."""
        import torch  # noqa: PLC0415

        torch.save(module, path)

    @staticmethod
    def tensor(images: np.ndarray) -> Any:
        """Return (N, C, H, W) images on the device, as the network takes them."""
        import torch  # noqa: PLC0415

        x = torch.from_numpy(np.ascontiguousarray(np.moveaxis(images, 1, 3)))
        return x.to(str(db.default_device())).movedim(3, 1)

    def load(self) -> Callable[[Any], Any]:
        """Return the network. The time to the first result begins here, before the import."""
        import torch  # noqa: PLC0415

        from dnnbind.integrations.torch import backend  # noqa: PLC0415

        self._records = logging.handlers.BufferingHandler(10**6)
        logging.getLogger("dnnbind").addHandler(self._records)
        logging.getLogger("dnnbind").setLevel(logging.DEBUG)
        return torch.compile(self._module, backend=backend)

    def explain(self, x: Any) -> str:
        """Return the compiler's table, which the back end logs as it compiles."""
        messages = (record.getMessage() for record in self._records.buffer)
        return next(message for message in messages if message.startswith("step"))


FrontEnd = type[Plain] | type[Onnx] | type[Torch]
BY_SUFFIX = {each.suffix: each for each in (Plain, Onnx, Torch)}
