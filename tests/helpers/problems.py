"""Running a problem that no public function describes, or one chosen candidate of a problem."""

import numpy as np

import dnnbind as db
from dnnbind._backends import backend_for
from dnnbind._backends.cuda.ops import lowerings
from dnnbind._backends.cuda.planning.select import Search, select
from dnnbind._core.options import Policy
from dnnbind._runtime.launch import launch

EPS = 1e-5


def specs_of(tensors):
    """Return the specs of a dict of tensors, in which ``None`` stays."""
    return {name: None if each is None else each._open().spec for name, each in tensors.items()}


def run_problem(problem, tensors, executable=None):
    """Fill the results among these tensors, by default with the back end's own choice."""
    backend = backend_for(problem.result.device)
    views = [tensors[name]._open() for name in problem.operands]
    executable, count = executable or backend.prepare(problem, Policy(), None), len(problem.results)
    scalars = (EPS,) if hasattr(problem, "norm") else ()
    launch(backend, executable, backend.default_stream, views[:-count], views[-count:], scalars)


def candidates_of(problem):
    """Return a GPU's candidates, best first."""
    search = Search(backend_for(problem.result.device)._gpu, Policy())
    return list(lowerings.candidates(problem, search))


def forced(problem, candidate):
    """Return the executable of that candidate."""
    gpu = backend_for(problem.result.device)._gpu
    return gpu.context.relaxed(select, gpu, problem, Policy(), lambda *_: [candidate])


def with_pitch(array, padding):
    """Return a view of an array's values whose rows are followed by so many NaN, and its base."""
    padded = np.full((*array.shape[:-1], array.shape[-1] + padding), np.nan, array.dtype)
    padded[..., : array.shape[-1]] = array
    base = db.asarray(padded)
    return base[..., : array.shape[-1]], base
