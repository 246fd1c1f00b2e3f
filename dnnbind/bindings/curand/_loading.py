"""Loading cuRAND."""

from dnnbind.bindings._library import Library
from dnnbind.errors import check_curand

library = Library("curand", "cuRAND", check_curand)
