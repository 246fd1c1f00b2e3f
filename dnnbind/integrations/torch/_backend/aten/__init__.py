"""ATen's operators as dnnbind's public functions, one family a file."""

from dnnbind.integrations.torch._backend.aten import (
    indexing,
    layers,
    pointwise,
    reductions,
    shapes,
)
from dnnbind.integrations.torch._backend.aten.table import ROWS

__all__ = ["ROWS", "indexing", "layers", "pointwise", "reductions", "shapes"]
