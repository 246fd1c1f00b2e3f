"""The bytes of a saved plan.

They are four lines: the format, the SHA-256 of the rest, dnnbind's JSON, and cuDNN's JSON.
"""

from __future__ import annotations

import hashlib
import json

from dnnbind.bindings.cudnn._graph.signature import Signature
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._library import version
from dnnbind.errors import NotSupportedError

_NAME, _FORMAT = b"dnnbind cudnn plan ", b"1"


def pack(handle: Handle, signature: Signature, plan: bytes) -> bytes:
    """Return the bytes for a plan, which cuDNN has written as JSON."""
    header = {"platform": _platform(handle), "signature": signature.to_json()}
    body = json.dumps(header).encode() + b"\n" + plan
    return b"\n".join((_NAME + _FORMAT, _digest(body), body))


def unpack(handle: Handle, data: bytes) -> tuple[Signature, bytes]:
    """Undo `pack`. cuDNN trusts what it is given, so nothing damaged or foreign may reach it."""
    if not data.startswith(_NAME):
        raise ValueError("this is not a saved plan, or its start is damaged")
    first, digest, body, *_ = *data.split(b"\n", 2), b"", b""
    if digest != _digest(body) or first != _NAME + _FORMAT:
        raise ValueError(
            "this saved plan is damaged, cut short or from a later dnnbind; build it again"
        )
    line, _, plan = body.partition(b"\n")
    header = json.loads(line)
    if header["platform"] != _platform(handle):
        raise NotSupportedError(
            f"this plan was built for {header['platform']}, but here is {_platform(handle)}; "
            "build it again"
        )
    return Signature.from_json(header["signature"]), plan


def _digest(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _platform(handle: Handle) -> str:
    gpu = handle._context.properties
    return f"{gpu.name} (sm_{gpu.capability}, {gpu.multiprocessors} SMs) with cuDNN {version()}"
