"""`Ref.rebased`, on which all passes rely, against NumPy's own views."""

import numpy as np
import pytest

import dnnbind as db
from dnnbind._compiler.values import Ref, Value


def random_view(rng, t):
    for _ in range(rng.integers(4)):
        kind = rng.integers(4)
        if kind == 0:
            t = t.permute(rng.permutation(t.ndim).tolist())
        elif kind == 1:
            steps = rng.choice([1, 1, 2, -1, -3], t.ndim).tolist()
            t = t[
                tuple(
                    slice(rng.choice([None, n // 2]), None, s)
                    for n, s in zip(t.shape, steps, strict=True)
                )
            ]
        elif kind == 2:
            first = rng.choice([n for n in range(1, t.size + 1) if t.size % n == 0])
            regrouped = t._view.reshape((int(first), t.size // int(first)))
            t = db.Tensor(regrouped) if regrouped else t
        else:
            t = db.broadcast_to(t, (2, *t.shape))
    return t


def ref_of(tensor, whole, value):
    return Ref(value, tensor.ptr - whole.ptr, tensor._view.spec)


@pytest.mark.parametrize("seed", range(4))
def test_a_rebased_view_holds_the_same_elements(seed):
    rng, found = np.random.default_rng(seed), 0
    with db.options(device="cpu"):
        for _ in range(300):
            shape = tuple(rng.choice([1, 2, 3, 4, 6], rng.integers(1, 5)).tolist())
            old = db.asarray(np.arange(np.prod(shape), dtype="int32").reshape(shape))
            order = rng.permutation(len(shape))
            room = db.zeros([2 * shape[axis] for axis in order], dtype="int32")
            crop = tuple(
                slice(None, n) if rng.integers(2) else slice(None, None, -2) for n in shape
            )
            new = room.permute(np.argsort(order).tolist())[crop].fill(old)

            view, value = random_view(rng, old), Value(old.nbytes)
            frame, onto = ref_of(old, old, value), ref_of(new, room, Value(room.nbytes))
            if rebased := ref_of(view, old, value).rebased(frame, onto):
                seen = db.Tensor(room._view.seen_as(rebased.spec, rebased.offset))
                assert seen.tolist() == view.tolist()
                assert seen.ptr % rebased.spec.alignment == 0
                found += 1
    assert found > 200
