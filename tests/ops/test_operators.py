"""Tensor's operators on integers and bool, and what ``==`` means."""

import operator
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.support import assert_same

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error::FutureWarning")]

A, B = np.array([-7, 2, 12, 5], "int32"), np.array([2, 2, -5, 9], "int32")


@pytest.mark.parametrize(
    "name",
    ["sub", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift", "lt", "le", "eq", "ne"],
)
def test_each_form_of_an_operator(name, device):
    apply = getattr(operator, f"__{name}__")
    for other in (B, B.tolist(), 2, np.int32(2)):
        forward, backward = apply(db.asarray(A), other), apply(other, db.asarray(A))
        assert (type(backward), backward.device) == (db.Tensor, device)
        assert_same(forward, apply(A, np.array(other, "int32")))
        assert_same(backward, apply(np.array(other, "int32"), A))
    if in_place := getattr(operator, f"__i{name}__", None):
        t = db.asarray(A, copy=True)
        assert in_place(t, db.asarray(B)) is t
        assert_same(t, apply(A, B))


@pytest.mark.parametrize("apply", [operator.neg, operator.invert, abs])
@pytest.mark.parametrize("dtype", ["int8", "uint64"])
def test_unary_operators(apply, dtype):
    assert_same(apply(db.asarray(A.astype(dtype))), apply(A.astype(dtype)))


def test_masks_combine():
    a, b = db.asarray(A), db.asarray(B)
    assert_same((a > 0) & ~(a >= b) | False, (A > 0) & ~(A >= B))
    assert_same((a > 0) ^ (b > 0), (A > 0) != (B > 0))


def test_floats_have_no_bits():
    x = db.zeros(2)
    for call in (lambda: x & x, lambda: x > 0 | x, lambda: x ^ x, lambda: ~x):
        with pytest.raises(TypeError, match="takes bool or integers"):
            call()


def test_equality_with_other_libraries(device):
    t = db.asarray([1, 2, 3])
    for other in (np.array([1, 2, 3]), torch.tensor([1, 2, 3], device=device), range(1, 4)):
        assert (t == other).tolist() == (other == t).tolist() == [True] * 3
        assert (t != other).tolist() == [False] * 3
    with pytest.raises(ValueError, match="one element"):
        bool(t == 1)
    with pytest.raises(TypeError, match="complex"):
        operator.eq(t, 1 + 0j)


@pytest.mark.parametrize("make", [lambda: db.zeros(3), lambda: db.Mat(2, 2)])
def test_dnnbinds_own_arrays_compare_by_identity(make):
    t = make()
    for other in (t, t.clone(), db.zeros(1), db.Mat(1, 1)):
        with pytest.warns(FutureWarning, match="equal") as caught:
            results = t == other, t != other
        assert results == (t is other, t is not other)
        assert [each.filename for each in caught] == [__file__] * 2


@pytest.mark.parametrize("make", [lambda: db.zeros(3), lambda: db.Mat(2, 2)])
def test_containers_and_other_objects_are_undisturbed(make):
    t, twin = make(), make()
    for other in (None, "x", b"x", np.str_("x"), object(), np.ndarray, [None], ("a", 1), {}):
        assert (t == other, t != other, t in [other]) == (False, True, False)
    assert t == mock.ANY
    assert t in [None, t]
    for container in ({t: 1}, {t}, weakref.WeakKeyDictionary({t: 1}), weakref.WeakSet([t])):
        assert (t in container, twin in container) == (True, False)


def test_a_mat_compares_its_pixels():
    m = db.Mat(1, 2)
    m[0, 1] = 9
    assert (m == 9).tolist() == (m != [0]).tolist() == [[[False], [True]]]
    assert (m == torch.tensor(9, dtype=torch.uint8)).tolist() == [[[False], [True]]]
    if m.device == "cpu":
        assert (m == m.numpy()).all()


def test_a_sequence_that_is_no_operand_is_just_unequal(device):
    t = db.asarray([1, 2, 3])
    assert (t == [1, 0, 3]).tolist() == [True, False, True]
    assert [t == other for other in ([], (1, 2), [t], [[1], [1, 2]])] == [False] * 4
