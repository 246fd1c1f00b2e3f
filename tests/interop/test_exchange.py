"""DLPack and __cuda_array_interface__, in and out."""

import gc
import weakref

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.support import FLOATS, assert_conv, random_array, row


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack:
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)
        self.__dlpack_device__ = array.__dlpack_device__


class OnlyCudaInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.mark.parametrize("wrap", [lambda t: t, OnlyDLPack, OldDLPack])
@pytest.mark.parametrize("dtype", [*FLOATS, "bool", "uint8", "int64"])
def test_pytorch_shares_memory_both_ways(dtype, wrap, device):
    theirs = torch.arange(24, device=device).to(getattr(torch, dtype)).reshape(2, 3, 4)[:, 1:, ::2]
    ours = db.from_dlpack(wrap(theirs))
    back = torch.from_dlpack(wrap(ours))
    assert (ours.ptr, ours.strides, ours.device) == (theirs.data_ptr(), theirs.stride(), device)
    assert (back.data_ptr(), back.stride(), back.dtype) == (ours.ptr, ours.strides, theirs.dtype)
    assert ours.tolist() == theirs.tolist()
    ours.fill(1)
    assert back.all()


def test_pytorch_operands_and_out(device):
    rng = np.random.default_rng(0)
    x, w = random_array(rng, (2, 4, 6, 6)), random_array(rng, (3, 4, 3, 3))
    theirs = torch.from_numpy(x).to(device, memory_format=torch.channels_last)
    weight = torch.nn.Parameter(torch.from_numpy(w).to(device))
    out = torch.empty(2, 3, 4, 4, device=device)
    with torch.no_grad():
        assert db.conv2d(theirs, weight).layout == "NHWC"
        assert db.conv2d(theirs, weight, out=out) is out
    assert_conv(out.cpu(), x, w)


def test_lazy_negation_is_honoured(device):
    negated = torch.tensor([[[[1j, 2j, 3j]]]], device=device).conj().imag
    assert negated.is_neg()
    assert db.conv2d(negated, row([1, 10])).tolist() == [[[[-21, -32]]]]
    with pytest.raises(ValueError, match="copy"):
        db.conv2d(row([1, 2, 3]), row([1]), out=negated)
    with pytest.raises(BufferError):
        db.from_dlpack(negated)


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_memory_are_refused(device):
    freed = torch.ones(9, device=device)[1:]
    freed.untyped_storage().resize_(0)
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    for tensor in (freed, masked, torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])):
        with pytest.raises(TypeError, match="no memory"):
            db.asarray(tensor)


def test_a_crop_of_one_channel_stays_channels_last(device):
    theirs = torch.ones(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    assert db.conv2d(theirs[:, :1, 1:], np.ones((2, 1, 1, 1), "float32")).layout == "NHWC"


def test_autograd_notices_a_write(device):
    weight, saved = torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)
    loss = (weight * saved).sum()
    db.conv1d([[[1.0, 2.0]]], [[[1.0]]], out=saved[None, None])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_negative_strides_are_not_exported(device):
    t = db.asarray([[1, 2, 3]])
    with pytest.raises(BufferError, match="copy=True"):
        t[:, ::-1].__dlpack__()
    assert torch.from_dlpack(t[:, ::-1].__dlpack__(copy=True)).tolist() == [[3, 2, 1]]
    assert torch.from_dlpack(t[:, ::-1][:, :1].T[::-1]).tolist() == [[3]]
    assert np.from_dlpack(t, device="cpu").tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors(shape, device):
    theirs = torch.from_dlpack(db.zeros(shape))
    assert theirs.shape == db.from_dlpack(OnlyDLPack(theirs)).numpy().shape == shape


def test_read_only_is_carried_both_ways():
    t = db.from_dlpack(OnlyDLPack(np.frombuffer(b"abcd", "uint8")))
    assert not np.from_dlpack(t).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        t.fill(0)


def test_memory_lives_as_long_as_any_holder():
    values = np.arange(3.0)
    theirs, values = torch.from_dlpack(db.from_dlpack(OnlyDLPack(values))), weakref.ref(values)
    gc.collect()
    assert (values() is not None, theirs.tolist()) == (True, [0, 1, 2])
    del theirs
    assert values() is None


def test_a_rejected_capsule_keeps_the_error_and_frees_once(device):
    gc.collect()
    before = db.memory_info().used
    if device != "cpu" or np.lib.NumpyVersion(np.__version__) < "2.5.0":  # which reads bfloat16
        with pytest.raises((RuntimeError, BufferError), match="Unsupported"):
            np.from_dlpack(db.zeros(1000, dtype="bfloat16"))
    with pytest.raises(ZeroDivisionError):
        [db.zeros(1000).__dlpack__(), 1 / 0]
    gc.collect()
    assert db.memory_info().used == before


def test_host_tensors_have_no_cuda_interface():
    assert not hasattr(db.zeros(1, device="cpu"), "__cuda_array_interface__")


@pytest.mark.gpu
def test_cuda_interface_both_ways():
    t = db.asarray(np.arange(6, dtype="int16").reshape(2, 3), device="cuda")[:, ::-1]
    interface = t.__cuda_array_interface__
    assert (interface["strides"], interface["typestr"], interface["stream"]) == ((6, -2), "<i2", 1)
    back = db.asarray(OnlyCudaInterface(t))
    assert (back.ptr, back.tolist()) == (t.ptr, [[2, 1, 0], [5, 4, 3]])
    assert torch.as_tensor(OnlyCudaInterface(t[:, ::-1]), device="cuda").data_ptr() == t.ptr - 4
    with pytest.raises(ValueError, match="read-only"):
        db.asarray(OnlyCudaInterface(t, data=(t.ptr, True))).fill(0)


@pytest.mark.gpu
def test_closing_leaves_a_cuda_interface_export_alive():
    with db.full(4, 1, device="cuda") as t:
        theirs = torch.as_tensor(t, device="cuda")
    db.release_memory()
    db.full(4, 9, device="cuda")
    assert theirs.tolist() == [1] * 4


@pytest.mark.gpu
def test_gpu_arrays_in_any_byte_order_and_alignment():
    records = np.zeros(3, [("flag", "u1"), ("value", ">f4")])
    records["value"] = [1, 2, 3]
    raw = db.asarray(records.view("uint8"), device="cuda")
    x = OnlyCudaInterface(raw[1:], typestr=">f4", shape=(1, 1, 3), strides=(0, 0, 5))
    db.conv1d(x, [[[2]]], out=x)
    assert raw.numpy().view(records.dtype).tolist() == [(0, 2), (0, 4), (0, 6)]


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    x, out = cupy.asarray(row([1, 2, 3]))[..., ::-1], cupy.empty((1, 1, 1, 2), "float32")
    assert db.asarray(x).ptr == x.data.ptr
    assert db.conv2d(x, row([1, 10]), out=out).tolist() == [[[[23, 12]]]]
    y = db.conv2d(x, row([1, 10]))
    for view in (cupy.from_dlpack(y), cupy.asarray(y)):
        assert (view.data.ptr, view.tolist()) == (y.ptr, [[[[23, 12]]]])


@pytest.mark.gpu
def test_jax():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.asarray(row([1, 2, 3]), "bfloat16")
    y = db.conv2d(x, [[[[1, 10]]]])
    assert (y.is_gpu, jnp.from_dlpack(y).tolist()) == (True, [[[[21, 32]]]])
    with pytest.raises(ValueError, match="read-only"):
        db.conv2d(x, [[[[1]]]], out=x)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
def test_numba():
    numba = pytest.importorskip("numba.cuda")
    y = db.conv2d(numba.to_device(row([1, 2, 3]), stream=numba.stream()), row([1, 10]))
    assert numba.as_cuda_array(y).copy_to_host().tolist() == [[[[21, 32]]]]
