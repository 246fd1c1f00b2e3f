"""Read the declarations of NVIDIA's installed headers, with the help of a C++ compiler.

The compiler preprocesses the headers, which drops their comments, and evaluates their constants.
A statement of an unknown form is an error, so that no declaration is left out unnoticed.
"""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_WHEELS = "nvidia-cudnn-cu13", "nvidia-cublas", "nvidia-curand", "nvidia-cuda-runtime"
_LIBRARY_HEADER = re.compile(r"(cudnn\w*|cublas\w*|curand|library_types)\.h")
# The CUDA runtime's headers need parts of the toolkit that no wheel here has. They are replaced by
# empty files, and the few types that the libraries take from them are declared first.
_RUNTIME_HEADERS = "cuComplex cuda_bf16 cuda_fp16 cuda_runtime cuda_runtime_api driver_types"
_PRELUDE = """
#include <cstdint>
#include <cstdio>
#include <iomanip>
#include <iostream>
#include "library_types.h"
typedef struct CUstream_st* cudaStream_t;
typedef struct CUgraph_st* cudaGraph_t;
struct cuComplex { float x, y; };
struct cuDoubleComplex { double x, y; };
struct __half;
struct __nv_bfloat16;
#define __host__
"""
_NOT_A_CONSTANT = re.compile(r".*(API|_H_*|DEPRECATED\w*|_(MAJOR|MINOR|PATCH\w*|BUILD|VERSION))")


class Variable(NamedTuple):
    """A parameter, a field or a typedef."""

    #: Such as ``const float* const*``. An array parameter is a pointer.
    type: str
    name: str
    #: Of an array that is no parameter.
    length: int | None = None


class Prototype(NamedTuple):
    """A function, or the type of a callback."""

    result: str
    name: str
    parameters: tuple[Variable, ...]


class Struct(NamedTuple):
    """A struct whose fields are public."""

    name: str
    fields: tuple[Variable, ...]


@dataclass
class Declarations:
    """What some headers declare, in their order."""

    #: The members of each enum, by the name of its typedef.
    enums: dict[str, list[str]] = field(default_factory=dict)
    #: The values of the enums' members, and of the macros that are numbers.
    values: dict[str, int | float] = field(default_factory=dict)
    types: dict[str, Variable | Prototype | Struct] = field(default_factory=dict)
    functions: dict[str, Prototype] = field(default_factory=dict)
    #: The macros that rename a function.
    aliases: dict[str, str] = field(default_factory=dict)
    inline_functions: list[str] = field(default_factory=list)


def read(headers: Iterable[str]) -> Declarations:
    """Return the declarations of `headers`, and of the libraries' headers that they include."""
    found = Declarations()
    for header in headers:  # one at a time, as cublas.h and cublas_v2.h exclude each other
        parts = re.split(r'(?m)^# \d+ "(.*?)".*\n', _compile(header, "", "-E", "-dD"))
        files = zip(parts[1::2], parts[2::2], strict=True)
        text = "".join(text for path, text in files if _LIBRARY_HEADER.fullmatch(Path(path).name))
        macros = dict(re.findall(r"(?m)^#define (\w+) +(\S.*)", text))
        for statement in _statements(re.sub(r"(?m)^#.*", "", text), found):
            _parse(statement, found)
        found.aliases |= {name: body for name, body in macros.items() if body in found.functions}
        names = [name for members in found.enums.values() for name in members]
        names += [name for name in macros if name.isupper() and not _NOT_A_CONSTANT.fullmatch(name)]
        names = [name for name in names if name not in found.values]
        found.values |= zip(names, evaluate(header, names), strict=True)
    return found


def evaluate(header: str, expressions: Iterable[str]) -> list[int | float]:
    """Return what the compiler makes of each expression, after including `header`."""
    prints = "".join(f'std::cout << ({each}) << "\\n";' for each in expressions)
    main = f"int main() {{ std::cout << std::showpoint << std::setprecision(15); {prints} }}"
    with tempfile.TemporaryDirectory() as folder:
        _compile(header, main, "-o", program := str(Path(folder, "evaluate")))
        lines = subprocess.check_output([program], text=True).split()
    return [float(line) if "." in line else int(line) for line in lines]


def exported(wheel: str, library: str) -> set[str]:
    """Return the symbols that one of a wheel's shared libraries defines."""
    files = importlib.metadata.files(wheel) or []
    path = next(file.locate() for file in files if file.name.startswith(f"lib{library}.so"))
    table = subprocess.check_output(["nm", "--dynamic", "--defined-only", str(path)], text=True)
    return {line.split()[-1].partition("@")[0] for line in table.splitlines()}


def _compile(header: str, code: str, *flags: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for wheel in _WHEELS:
            for file in importlib.metadata.files(wheel) or []:
                if _LIBRARY_HEADER.fullmatch(file.name):
                    shutil.copy(file.locate(), folder)
        for name in _RUNTIME_HEADERS.split():
            Path(folder, f"{name}.h").touch()
        command = [os.environ.get("CXX", "c++"), "-w", f"-I{folder}", *flags, "-xc++", "-"]
        source = f'{_PRELUDE}#include "{header}"\n{code}'
        return subprocess.check_output(command, input=source, text=True)


def _statements(text: str, found: Declarations) -> Iterator[str]:
    """Split preprocessed C++ at the semicolons outside braces, noting the inline functions."""
    inline = re.compile(r"(?ms)^static inline \w+ (\w+)\(.*?^\}")
    found.inline_functions += inline.findall(text)
    text = " ".join(inline.sub("", text).replace('extern "C" {', "").split())
    for statement in re.findall(r"((?:[^;{]|\{[^{}]*\})*);", text):
        yield statement.lstrip("} ").strip()  # a leading brace ends an extern "C"


def _parse(statement: str, found: Declarations) -> None:
    if match := re.fullmatch(r"(?:typedef )?enum ?(\w*) ?\{(.*)\} ?(\w*)", statement):
        tag, body, name = match.groups()
        found.enums[name or tag] = re.findall(r"(?:^|,) ?(\w+)", body)
        if name and tag and tag != name:  # in C++, the tag names the type too
            found.types[tag] = Variable(name, tag)
    elif match := re.fullmatch(r"typedef struct ?\w* ?\{(.*);\s*\} ?(\w+)", statement):
        found.types[match[2]] = Struct(match[2], tuple(map(_variable, match[1].split(";"))))
    elif match := re.fullmatch(r"typedef (\w+) ?\(\*(\w+)\) ?\((.*)\)", statement):
        found.types[match[2]] = Prototype(match[1], match[2], _parameters(match[3]))
    elif match := re.fullmatch(r"typedef ([^(){}]*)", statement):
        typedef = _variable(match[1])
        found.types[typedef.name] = typedef
    elif match := re.fullmatch(r"([^(){}]*)\(([^(){}]*)\)", statement):
        result, name, _ = _variable(match[1])
        found.functions.setdefault(name, Prototype(result, name, _parameters(match[2])))
    elif not re.fullmatch(r"struct \w+", statement):
        raise ValueError(f"cannot read this statement: {statement}")


def _parameters(text: str) -> tuple[Variable, ...]:
    if text.strip() in ("", "void"):
        return ()
    parameters = []
    for position, each in enumerate(text.split(",")):
        unnamed = re.fullmatch(r"\s*(const )?\w+[\s*]*", each)
        each = f"{each} argument{position}" if unnamed else each  # noqa: PLW2901
        kind, name, _ = _variable(re.sub(r"(\w+) ?\[\w*\]", r"* \1", each))
        parameters.append(Variable(kind if "*" in kind else kind.removeprefix("const "), name))
    return tuple(parameters)


def _variable(text: str) -> Variable:
    match = re.fullmatch(r"(.*[ *])(\w+)(?:\[(\d+)\])?", text.strip())
    if match is None:
        raise ValueError(f"cannot read this declaration: {text}")
    words = [word for word in re.findall(r"\w+|\*", match[1]) if word not in ("struct", "enum")]
    if words[-1] == "const":  # the variable itself, which is nothing to a caller
        words.pop()
    return Variable(" ".join(words).replace(" *", "*"), match[2], match[3] and int(match[3]))
