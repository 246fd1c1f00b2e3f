"""What the compiler's tests share."""

import numpy as np

import dnnbind as db
from dnnbind._compiler.structure import flatten
from tests.helpers.support import as_float64, numpy_dtype

_TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2, "float32": 1e-4, "float64": 1e-11}


def maker(dtype="float32", seed=0):
    """Return a function that makes seeded tensors of any shape, with values of about `spread`."""
    rng = np.random.default_rng(seed)

    def make(*shape, spread=1.0, layout=None):
        values = (spread * rng.standard_normal(shape)).astype(numpy_dtype(dtype))
        return db.asarray(values).to(layout=layout)

    return make


def assert_alike(result, expected):
    """Compare two nests of arrays, up to rounding."""
    arrays, wanted = [], []
    assert flatten(result, arrays) == flatten(expected, wanted)
    for array, reference in zip(arrays, wanted, strict=True):
        assert (array.shape, array.dtype) == (reference.shape, reference.dtype)
        exact = as_float64(reference)
        scale = np.abs(exact[np.isfinite(exact)]).max(initial=0)
        tolerance = _TOLERANCES.get(array.dtype.name, 0) * scale
        np.testing.assert_allclose(as_float64(array), exact, rtol=0, atol=tolerance)


def steps_of(fn, *args, freeze=True, fold=False):
    """Check three calls against the eager function. Return each step's operations."""
    fast, expected = db.compile(fn, freeze=freeze, fold=fold), fn(*args)
    for _ in range(3):
        assert_alike(fast(*args), expected)
    heading, *rows = fast.explain(*args).splitlines()
    column = slice(heading.index("operations"), heading.index("result"))
    return [row[column].strip() for row in rows if row[0].isdigit()]
