"""Building, running, saving and releasing plans."""

import gc
import re
import types

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnbind as db
from dnnbind.bindings import cuda, cudnn
from dnnbind.bindings._owner import live_handles, release_deferred
from dnnbind.bindings.cudnn._graph import plan as plan_module
from dnnbind.bindings.cudnn._graph import saved
from tests.helpers.graphs import Trial, assert_near, download, poisoned
from tests.helpers.mock_gpu import is_mock

pytestmark = pytest.mark.gpu
needs_real_gpu = pytest.mark.skipif(is_mock(), reason="needs a real GPU")


def convolution(activation=None, layout="NHWC"):
    """Return a trial with its tensors, and with ``exact``. A plain one compiles nothing."""
    t = Trial()
    t.x, xv = t.normal((2, 32, 6, 5), layout=layout, name="x")
    t.w, wv = t.normal((16, 32, 3, 3), layout=layout, name="w")
    y, t.exact = t.graph.convolution(t.x, t.w), functional.conv2d(xv, wv)
    if activation:
        t.gain = t.graph.scalar(0.5, name="gain")
        y, t.exact = t.graph.pointwise(activation, t.graph.pointwise("MUL", y, t.gain)), t.exact / 2
    t.y = t.graph.output(y, "float16", name="y")
    return t


@pytest.fixture(scope="module")
def plain():
    t = convolution()
    t.plan = t.graph.build()
    return t


@pytest.fixture(scope="module")
def fused():
    t = convolution("ABS")
    t.plan = t.graph.build()
    return t


@pytest.fixture(scope="module")
def scratchy():
    """A norm whose statistics go to the workspace."""
    t = Trial()
    x, xv = t.normal((4, 32, 6, 5), layout="NHWC")
    (scale, sv), (bias, bv) = (t.normal((1, 32, 1, 1), "float32") for _ in range(2))
    t.y = t.graph.output(t.graph.norm_forward("BATCH_NORM", x, scale, bias), "float16")
    t.exact = functional.batch_norm(xv, None, None, sv.flatten(), bv.flatten(), training=True)
    t.plan = t.graph.build()
    assert t.plan.workspace_bytes
    return t


# ---- Engines


@pytest.mark.parametrize("activation", [None, "ABS"])
def test_each_engine_gives_the_same(activation):
    t = convolution(activation)
    listed = {each.index: each for each in t.graph.engines()}
    assert len(listed) > 1
    assert set(listed.values()) <= set(t.graph.engines())
    for engine in listed.values():
        expected = {t.y: t.exact.abs() if activation else t.exact}
        t.check(expected, plan=t.graph.build(engine=engine))
    with pytest.raises(ValueError, match="another graph"):
        convolution().graph.build(engine=engine)
    with pytest.raises(TypeError, match="engines"):
        t.graph.build(engine=0)


def test_a_refusal_has_cudnns_reasons_and_leaves_its_log_quiet(capfd):
    t = convolution("SWISH_FWD", "NCHW")
    assert t.graph.engines() == []
    with pytest.raises(db.NotSupportedError, match=re.escape("N(D)HWC")):
        t.graph.build()
    with pytest.raises(db.CudnnError):
        cudnn.TensorDescriptor((1, 1, 1, -1))
    assert capfd.readouterr() == ("", "")


def test_the_workspace_limit_counts_the_graphs_own_tensors(scratchy):
    with pytest.raises(db.NotSupportedError, match="more than workspace_limit"):
        scratchy.graph.build(workspace_limit=100)
    with db.options(workspace_limit=100), pytest.raises(db.NotSupportedError, match="workspace"):
        scratchy.graph.build()
    assert convolution(layout="NCHW").graph.build(workspace_limit=0).workspace_bytes == 0


def test_an_engine_with_an_erratum_is_not_offered():
    def indices(padding):
        g = cudnn.OperationGraph(cudnn.Handle())
        x = g.tensor((8, 64, 16, 16), layout="NCHW")
        g.output(g.convolution_backward_filter(x, x, (64, 64, 3, 3), padding=padding))
        return {each.index for each in g.engines()}

    if cudnn.version() // 100 != 919:
        pytest.skip("is about cuDNN 9.19")
    assert indices(1) & {1, 20}
    assert not indices(((0, 2), (0, 2))) & {1, 20}


def test_atomic_additions_are_refused_where_results_must_repeat():
    g = cudnn.OperationGraph(cudnn.Handle())
    q = [g.tensor((1, 2, 64, 32), "float16") for _ in range(5)]
    g.output(g.attention_backward(*q, g.tensor((1, 2, 64, 1)))[0])
    assert g.engines()
    with db.options(deterministic=True), pytest.raises(db.NotSupportedError, match="determin"):
        g.build()


@pytest.mark.parametrize(("mode", "repeats"), [("MAX", True), ("ADD", False), ("AVG", False)])
def test_a_sum_of_floats_is_not_deterministic(mode, repeats):
    g = cudnn.OperationGraph(cudnn.Handle())
    g.output(g.reduction(mode, g.tensor((512, 64)), 0))
    assert g.engines()
    with db.options(deterministic=True):
        assert bool(g.engines()) == repeats


# ---- Memory


def as_interface(tensor):
    return types.SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)


def as_cupy(tensor):
    return pytest.importorskip("cupy").from_dlpack(tensor)


def as_torch(tensor):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for the GPU")
    return torch.nn.Parameter(torch.from_dlpack(tensor))


@pytest.mark.parametrize(
    "given_as",
    [
        pytest.param(lambda x: x.ptr, id="address"),
        pytest.param(lambda x: np.int64(x.ptr), id="NumPy's integer"),
        pytest.param(lambda x: cuda.Memory(x.ptr, x.nbytes, None), id="allocation"),
        pytest.param(lambda x: x.permute(0, 2, 3, 1), id="memory order"),
        pytest.param(lambda x: x.permute(0, 2, 3, 1).reshape(-1), id="flat"),
        as_interface,
        pytest.param(as_cupy, marks=needs_real_gpu),
        pytest.param(as_torch, marks=needs_real_gpu),
    ],
)
def test_any_memory_will_do(plain, given_as):
    buffers = plain.buffers | {plain.y: poisoned(plain.y)}
    plain.plan.execute({key.name: given_as(memory) for key, memory in buffers.items()})
    assert_near(download(buffers[plain.y]), plain.exact, 2e-3)


def gpu(*shape, dtype="float16", layout=None):
    return db.empty(shape, dtype=dtype, layout=layout, device="cuda")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gpu(2, 32, 6, 5), "has the strides"),
        (lambda: gpu(2, 32, 5, 6, layout="NHWC"), "of shape"),
        (lambda: gpu(2, 32, 6, 5, dtype="bfloat16", layout="NHWC"), "of bfloat16"),
        (lambda: as_interface(gpu(2, 32, 6, 5, dtype="int16", layout="NHWC")), "of int16"),
        (lambda: gpu(100), "3840 bytes"),
        (lambda: gpu(8000)[::2], "with gaps"),
        (lambda: cuda.malloc(100), "3840 bytes"),
        (lambda: gpu(8000)[1:], "no multiple of 16"),
        (
            lambda: db.zeros((2, 32, 6, 5), dtype="float16", layout="NHWC", device="cpu"),
            "not on a GPU",
        ),
        (lambda: torch.zeros(2, 6, 5, 32).half(), "not on a GPU"),
        (lambda: np.zeros((2, 6, 5, 32), "float16"), "not on a GPU"),
        (lambda: 0, "not on a GPU"),
        pytest.param(lambda: as_torch(gpu(2, 32, 6, 5)), "has the strides", marks=needs_real_gpu),
        pytest.param(lambda: as_cupy(gpu(2, 32, 6, 5)), "has the strides", marks=needs_real_gpu),
    ],
)
def test_memory_that_does_not_fit_is_refused_by_its_tensors_name(plain, make, words, monkeypatch):
    buffers = plain.buffers | {plain.y: poisoned(plain.y)}
    plain.plan.execute(buffers)
    monkeypatch.setattr(plain.plan, "_execute", lambda *_: pytest.fail("a launch"))
    for _ in range(2):
        with pytest.raises(ValueError, match=f"'x'.*{words}"):
            plain.plan.execute(buffers | {plain.x: make()})


def test_a_view_of_memory_that_has_run_is_checked_too(plain):
    buffers = plain.buffers | {plain.y: poisoned(plain.y)}
    plain.plan.execute(buffers)
    with pytest.raises(ValueError, match=r"'y'.*of shape"):
        plain.plan.execute(buffers | {plain.y: buffers[plain.y][:1]})


def test_wrong_keys(plain):
    buffers = plain.buffers | {plain.y: poisoned(plain.y)}
    with pytest.raises(ValueError, match=r"'y'.*no memory"):
        plain.plan.execute(plain.buffers)
    with pytest.raises(ValueError, match=r"'x'.*twice"):
        plain.plan.execute(buffers | {"x": buffers[plain.x]})
    for key in ("z", convolution().x):
        with pytest.raises(ValueError, match="no input, output or scalar"):
            plain.plan.execute(buffers | {key: buffers[plain.x]})
    with pytest.raises(TypeError, match=r"'x'.*not list"):
        plain.plan.execute(buffers | {plain.x: [1]})
    with pytest.raises(TypeError, match="a dict, not list"):
        plain.plan.execute([*buffers.values()])


@pytest.mark.parametrize("distance", [-16, 0, 3824])
def test_an_output_may_not_overlap_an_input(plain, distance):
    ptr = (block := gpu(8192)).ptr + 4096
    with pytest.raises(ValueError, match=r"'y'.*written over <tensor 'x'"):
        plain.plan.execute(plain.buffers | {plain.x: ptr, plain.y: ptr + distance})
    plain.plan.execute(plain.buffers | {plain.x: ptr, plain.y: block[2048 + 1920 :]})


def test_a_read_only_tensor_is_no_output(plain):
    interface = (y := poisoned(plain.y)).__cuda_array_interface__ | {"data": (y.ptr, True)}
    locked = types.SimpleNamespace(__cuda_array_interface__=interface)
    for memory in (locked, db.asarray(locked)):
        with pytest.raises(ValueError, match=r"'y'.*read-only"):
            plain.plan.execute(plain.buffers | {plain.y: memory})


def test_a_result_may_replace_the_residual_but_not_a_factor():
    t = Trial()
    (a, av), (b, bv), (c, cv), g = *(t.normal((64, 64)) for _ in range(3)), t.graph
    product = g.matmul(g.pointwise("ABS", a, dtype="float16"), b)
    y, plan = g.output(g.pointwise("ADD", product, c), "float16"), g.build()
    with pytest.raises(ValueError, match="written over"):
        plan.execute(t.buffers | {y: t.buffers[a]})
    plan.execute(t.buffers | {y: t.buffers[c]})
    assert_near(download(t.buffers[c]), av.abs() @ bv + cv, 2e-3)


def test_a_pointwise_graph_runs_in_place_and_at_a_small_alignment():
    t = Trial()
    x = t.graph.tensor((63,), alignment=4)
    y = t.graph.output(t.graph.pointwise("NEG", x), alignment=4)
    memory = db.asarray(np.arange(64, dtype="float32"), device="cuda")
    t.graph.build().execute({x: memory[1:], y: memory[1:]})
    assert_near(download(memory), -torch.arange(64), 0)


def test_a_scalar_may_change_for_one_launch(fused):
    outputs = [poisoned(fused.y) for _ in range(3)]
    for scalars, y in zip([{fused.gain: 2}, {}, {"gain": -1.5}], outputs, strict=True):
        fused.plan.execute(fused.buffers | {fused.y: y} | scalars)
    for factor, y in zip((4, 1, 3), outputs, strict=True):
        assert_near(download(y), factor * fused.exact.abs(), 2e-3)
    with pytest.raises(TypeError, match=r"'gain'.*real number"):
        fused.plan.execute(fused.buffers | {fused.y: y, "gain": y})


def test_addresses_may_outnumber_the_variant_packs(plain, monkeypatch):
    monkeypatch.setattr(plan_module, "_MAX_PACKS", 4)
    plan, outputs = plain.graph.build(), [poisoned(plain.y) for _ in range(12)]
    before = live_handles().get("cudnn.VariantPack", 0)
    for y in outputs:
        plan.execute(plain.buffers | {plain.y: y})
    assert live_handles()["cudnn.VariantPack"] - before <= 4
    for y in outputs:
        assert_near(download(y), plain.exact, 2e-3)


# ---- Workspaces and streams


def test_the_callers_workspace(scratchy):
    y, nbytes = poisoned(scratchy.y), scratchy.plan.workspace_bytes
    buffers, room = scratchy.buffers | {scratchy.y: y}, gpu(nbytes + 256, dtype="uint8")
    for wrong, words in (
        (room[: nbytes - 1], "bytes"),
        (room[16:], "256"),
        (bytes(9), "GPU|bytes"),
    ):
        with pytest.raises((ValueError, TypeError), match=words):
            scratchy.plan.execute(buffers, workspace=wrong)
    scratchy.plan.execute(buffers, workspace=room[:nbytes])
    assert_near(download(y), scratchy.exact, 2e-3)


def test_each_stream_has_a_workspace_and_few_are_kept(scratchy):
    outputs = [poisoned(scratchy.y) for _ in range(12)]
    db.synchronize("cuda")
    before = live_handles().get("cuda.Memory", 0)
    for stream, y in zip([cuda.Stream() for _ in outputs], outputs, strict=True):
        scratchy.handle.set_stream(stream)
        scratchy.plan.execute(scratchy.buffers | {scratchy.y: y})
        stream.synchronize()
    scratchy.handle.set_stream(None)
    assert 1 < live_handles()["cuda.Memory"] - before <= 8
    for y in outputs:
        assert_near(download(y), scratchy.exact, 2e-3)


def test_a_launch_can_be_captured(scratchy):
    stream, y = cuda.Stream(), poisoned(scratchy.y)
    db.synchronize("cuda")
    scratchy.handle.set_stream(stream)
    graph = cuda.Graph(lambda: scratchy.plan.execute(scratchy.buffers | {scratchy.y: y}), stream)
    scratchy.handle.set_stream(None)
    assert np.isnan(download(y)).all()
    graph.launch(stream)
    stream.synchronize()
    assert_near(download(y), scratchy.exact, 2e-3)
    with (
        pytest.raises(db.NotSupportedError, match="left out of the graph"),
        db.options(device="cuda"),
    ):
        db.capture(lambda: scratchy.plan.execute(scratchy.buffers | {scratchy.y: y}))


# ---- Saving


@pytest.mark.parametrize("name", ["plain", "fused", "scratchy"])
def test_a_saved_plan_runs_by_names_or_by_a_like_graphs_tensors(name, request):
    t = request.getfixturevalue(name)
    loaded = cudnn.Plan.load(cudnn.Handle(), bytearray(t.plan.save()))
    assert loaded.workspace_bytes == t.plan.workspace_bytes
    assert repr(loaded.tensors) == repr(t.plan.tensors)
    exact = t.exact.abs() if name == "fused" else t.exact
    t.check({t.y: exact}, plan=loaded)
    y = poisoned(loaded.tensors[t.y.name])
    loaded.execute({key.name: memory for key, memory in t.buffers.items()} | {t.y.name: y})
    assert_near(download(y), exact, 2e-3)
    with pytest.raises(ValueError, match="no input"):
        loaded.execute({convolution(layout="NCHW").x: y})


def test_a_damaged_plan_is_refused(fused):
    data, rng = fused.plan.save(), np.random.default_rng(0)
    places = [*range(100), *rng.integers(100, len(data), 50)]
    flipped = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in places]
    for damaged in (*flipped, *(data[:at] for at in places), data + b" "):
        with pytest.raises(ValueError, match="damaged"):
            cudnn.Plan.load(fused.handle, damaged)


def test_a_plan_for_another_gpu_or_version_is_refused(plain, monkeypatch):
    data, context = plain.plan.save(), plain.handle._context
    with monkeypatch.context() as other:
        other.setattr(context, "properties", context.properties._replace(name="Another card"))
        with pytest.raises(db.NotSupportedError, match=r"built for .* but here is Another card"):
            cudnn.Plan.load(plain.handle, data)
    monkeypatch.setattr(saved, "version", lambda: 90100)
    with pytest.raises(db.NotSupportedError, match="cuDNN 90100"):
        cudnn.Plan.load(plain.handle, data)


# ---- Lifetimes


def test_nothing_is_left_of_a_graph_and_its_plans(scratchy):
    def counted():
        gc.collect()
        release_deferred()
        return live_handles()

    def use():
        t = convolution(layout="NCHW")
        plan = cudnn.Plan.load(t.handle, t.graph.build().save())
        t.results(t.y, plan=plan)
        scratchy.results(scratchy.y, plan=cudnn.Plan.load(t.handle, scratchy.plan.save()))
        assert counted() != before

    before = None
    use()
    before = counted()
    use()
    assert counted() == before


def test_a_closed_plan_or_handle_says_so():
    t = convolution()
    buffers = t.buffers | {t.y: poisoned(t.y)}
    with t.graph.build() as plan:
        plan.execute(buffers)
        packs = live_handles()["cudnn.VariantPack"]
    assert live_handles().get("cudnn.VariantPack", 0) == packs - 1
    for use in (lambda: plan.execute(buffers), plan.save):
        with pytest.raises(ValueError, match="Plan is closed"):
            use()
    plan = t.graph.build()
    t.handle.close()
    for use in (lambda: plan.execute(buffers), t.graph.build):
        with pytest.raises(ValueError, match="Handle is closed"):
            use()
