"""A dense layer as one cuBLASLt product, bound for the back end.

cuBLASLt's epilogues need a column-major result, so it computes the transpose: ``w @ x.T``.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from dnnbind import errors
from dnnbind._core.dtypes import FLOAT32, accumulator_dtype
from dnnbind._core.spec import Spec
from dnnbind.bindings._arguments import scalar
from dnnbind.bindings._library import create_handle, pointer_argument
from dnnbind.bindings._owner import Owner, own
from dnnbind.bindings.cublas._operands import DATA_TYPES
from dnnbind.bindings.cublaslt import raw
from dnnbind.bindings.cublaslt._loading import library
from dnnbind.errors import NotSupportedError

#: By activation: the epilogue without a bias, and with one.
EPILOGUES = {
    None: (raw.CUBLASLT_EPILOGUE_DEFAULT, raw.CUBLASLT_EPILOGUE_BIAS),
    "relu": (raw.CUBLASLT_EPILOGUE_RELU, raw.CUBLASLT_EPILOGUE_RELU_BIAS),
    "gelu_tanh": (raw.CUBLASLT_EPILOGUE_GELU, raw.CUBLASLT_EPILOGUE_GELU_BIAS),
}
_POINTER_BYTES = ctypes.c_size_t(ctypes.sizeof(ctypes.c_void_p))


class Linear:
    """``y = activation(x @ w.T + bias + residual)``, for matrices whose rows are contiguous.

    `w` may have contiguous columns instead, and the bias has the matrices' dtype. `handle` is
    cuBLAS's, which holds a cuBLASLt handle. Raises `NotSupportedError` if there is no algorithm.
    """

    def __init__(
        self,
        handle: int,
        matrices: tuple[Spec, Spec, Spec | None, Spec],
        has_bias: bool,
        activation: str | None,
        *,
        tf32: bool,
        workspace_limit: int,
    ) -> None:
        x, w, residual, y = matrices
        self._has_bias, self._has_residual = has_bias, residual is not None
        self._epilogue, self._real = EPILOGUES[activation][has_bias], accumulator_dtype(x.dtype)
        self._compute = raw.CUBLAS_COMPUTE_64F
        if self._real == FLOAT32:
            rounds = tf32 and x.dtype == FLOAT32
            self._compute = raw.CUBLAS_COMPUTE_32F_FAST_TF32 if rounds else raw.CUBLAS_COMPUTE_32F
        self._op = raw.CUBLAS_OP_T if w.strides[1] == 1 else raw.CUBLAS_OP_N
        stored = w if w.strides[1] == 1 else w.transposed()
        specs = stored, x, residual or y, y
        self._layouts = [_layout(spec) for spec in specs]
        #: The bias's address is in the descriptor, so a call takes one from here, and threads share
        #: none.
        self._idle = [self._descriptor()]

        self._choice, count = raw.cublasLtMatmulHeuristicResult_t(), ctypes.c_int()
        with _preference(specs, workspace_limit) as preference:
            a, b, c, d = self._layouts
            raw.cublasLtMatmulAlgoGetHeuristic(
                handle, self._idle[0], a, b, c, d, preference, 1, self._choice, count
            )
        if not count.value:
            raise NotSupportedError("cuBLASLt offers no algorithm")
        self.workspace_bytes: int = self._choice.workspaceSize
        self._arguments = (
            pointer_argument(handle),
            *(scalar(factor, self._real) for factor in (1, self._has_residual)),
            *(pointer_argument(layout.ptr) for layout in self._layouts),
            ctypes.byref(self._choice.algo),
            ctypes.c_size_t(self.workspace_bytes),
        )
        self._multiply = library.unchecked("cublasLtMatmul", keep_gil=False)
        self._set = library.unchecked("cublasLtMatmulDescSetAttribute", keep_gil=True)

    def run(self, pointers: Sequence[int], stream: int, scalars: Any = ()) -> None:
        """Queue it on the current GPU, for x, w, any bias and residual, y, and any workspace."""
        handle, alpha, beta, w_layout, x_layout, c_layout, y_layout, algo, room = self._arguments
        x, w, *rest = map(ctypes.c_void_p, pointers)
        workspace = rest.pop() if self.workspace_bytes else None
        try:
            descriptor = self._idle.pop()
        except IndexError:
            descriptor = self._descriptor()
        product, status = ctypes.c_void_p(descriptor.ptr), 0
        if self._has_bias:
            bias = raw.CUBLASLT_MATMUL_DESC_BIAS_POINTER, ctypes.byref(rest[0]), _POINTER_BYTES
            status = self._set(product, *bias)
        status = status or self._multiply(
            *(handle, product, alpha, w, w_layout, x, x_layout, beta),
            *(rest[-1 - self._has_residual], c_layout, rest[-1], y_layout),
            *(algo, workspace, room, ctypes.c_void_p(stream)),
        )
        self._idle.append(descriptor)
        if status:
            raise errors._CUBLAS.failure(status, "cublasLtMatmul")

    def _descriptor(self) -> Owner:
        product = _create("MatmulDesc", self._compute, DATA_TYPES[self._real.name])
        for attribute, value in (
            (raw.CUBLASLT_MATMUL_DESC_TRANSA, self._op),
            (raw.CUBLASLT_MATMUL_DESC_EPILOGUE, self._epilogue),
        ):
            _set(raw.cublasLtMatmulDescSetAttribute, product, attribute, ctypes.c_int32(value))
        return product


def _layout(spec: Spec) -> Owner:
    """Describe a row-major matrix, which to cuBLASLt is its transpose."""
    return _create("MatrixLayout", DATA_TYPES[spec.dtype.name], *spec.shape[::-1], spec.strides[0])


def _preference(specs: Sequence[Spec], workspace_limit: int) -> Owner:
    preference = _create("MatmulPreference")
    settings: dict[str, Any] = {
        "MAX_WORKSPACE_BYTES": ctypes.c_uint64(workspace_limit),
        # The other schemes round the partial sums of a split K, or add them atomically.
        "REDUCTION_SCHEME_MASK": ctypes.c_uint32(raw.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE),
    }
    for name, spec in zip("ABCD", specs, strict=True):
        settings[f"MIN_ALIGNMENT_{name}_BYTES"] = ctypes.c_uint32(spec.alignment)
    for name, value in settings.items():
        attribute = getattr(raw, f"CUBLASLT_MATMUL_PREF_{name}")
        _set(raw.cublasLtMatmulPreferenceSetAttribute, preference, attribute, value)
    return preference


def _create(kind: str, *arguments: int) -> Owner:
    create, destroy = (getattr(raw, f"cublasLt{kind}{verb}") for verb in ("Create", "Destroy"))
    return own(f"cublaslt.{kind}", create_handle(lambda ptr: create(ptr, *arguments)), destroy)


def _set(setter: Any, owner: Owner, attribute: int, value: Any) -> None:
    setter(owner, attribute, ctypes.byref(value), ctypes.sizeof(value))
