"""dnnbind's options as a string, the last argument of each operator.

So a backward pass, which runs on another thread, reuses those of the forward pass; and compiled
code has them as a constant, which a CUDA graph can hold.
"""

from __future__ import annotations

import json
import types
from collections.abc import Mapping
from typing import Any

import torch

import dnnbind as db

# Those that shape a plan. The device, the stream and the memory are PyTorch's.
_NAMES = "tf32", "deterministic", "engine", "autotune", "workspace_limit"

#: The options last seen, and their strings without and with PyTorch's wish for determinism.
_latest: list[tuple[Mapping[str, Any], list[str]]] = [({}, [])]


def current() -> str:
    """Return the options in force. Either library may ask for determinism."""
    text: str = _guarded.options if torch.compiler.is_dynamo_compiling() else _encoded()
    return text


def decoded(text: str) -> dict[str, Any]:
    """Return the keywords for `dnnbind.options`."""
    return dict(json.loads(text))


def wants_determinism() -> bool:
    """Tell whether either of PyTorch's flags asks for it."""
    return torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()


def _encoded() -> str:
    options, (known, texts) = db.get_options(), _latest[0]
    if options is not known:
        with db.options(device="cpu", stream=None) as settings:
            if settings["stream"] is not None:
                raise db.NotSupportedError(
                    "dnnbind.capture would miss PyTorch's part of the work; use torch.cuda.graph"
                )
        plain = {name: options[name] for name in _NAMES}
        texts = [json.dumps(plain), json.dumps(plain | {"deterministic": True})]
        _latest[0] = options, texts
    return texts[wants_determinism()]


def _attribute(name: str) -> str:
    if name != "options":
        raise AttributeError(name)
    return _encoded()


# Dynamo cannot trace `_encoded`. But it takes a module's attribute for a constant, reads it again
# before each call, and compiles anew if it has changed.
_guarded: Any = types.ModuleType(f"{__name__}.guarded")
_guarded.__getattr__ = _attribute
