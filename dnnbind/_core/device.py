"""The name of a place where tensors live."""

from __future__ import annotations

import functools
import re
from typing import TypeAlias


class Device:
    """``"cpu"``, ``"cuda"`` (the first GPU) or ``"cuda:N"``. Naming a GPU does not start CUDA.

    >>> Device("cuda"), Device("cuda").index, Device("cpu").index
    (Device('cuda:0'), 0, None)
    """

    __slots__ = ("_index", "_name")
    _index: int | None
    _name: str

    def __init__(self, name: DeviceLike) -> None:
        # A torch.device prints as its name.
        if not isinstance(name, str | Device) and type(name).__name__ != "device":
            raise TypeError(
                f"device must be a Device or a string such as 'cuda:0', not {name!r}{_hint(name)}"
            )
        match = re.fullmatch(r"cpu|(cuda)(?::([0-9]+))?", str(name))
        if match is None:
            raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}{_hint(name)}")
        self._index = int(match[2] or 0) if match[1] else None
        self._name = "cpu" if self._index is None else f"cuda:{self._index}"

    @property
    def index(self) -> int | None:
        """The GPU's number; ``None`` for the CPU."""
        return self._index

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Device({self._name!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str | Device):
            return NotImplemented
        return self._name == ("cuda:0" if (name := str(other)) == "cuda" else name)

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[type[Device], tuple[str]]:
        return Device, (self._name,)


def _hint(name: object) -> str:
    """PyTorch's ``to`` takes a dtype in the device's place."""
    return "; pass a dtype as dtype=" if re.search(r"float|int\d|bool", str(name)) else ""


DeviceLike: TypeAlias = Device | str

CPU = Device("cpu")


@functools.cache
def gpu(index: int) -> Device:
    """Return the GPU of that number."""
    return Device(f"cuda:{index}")


def naming_devices(error: Exception, *devices: Device) -> Exception:
    """Return an error about work that spans these devices, which `devices_in` then gives."""
    vars(error)["devices"] = devices
    return error


def devices_in(error: Exception) -> tuple[Device, ...]:
    """Return the devices that an error is about, if it came from `naming_devices`."""
    return tuple(vars(error).get("devices", ()))
