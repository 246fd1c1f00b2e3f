"""Autotuning. The choice is tested with made-up times, so that no test depends on speed."""

import logging
import types

import numpy as np
import pytest

import dnnbind as db
from dnnbind._backends.cuda.planning.autotune import Tuner
from dnnbind._backends.cuda.planning.harness import agree, noise
from dnnbind._core import disk_cache
from dnnbind._core.options import Policy
from dnnbind._core.spec import packed_spec
from tests.helpers.random_calls import KINDS, random_call
from tests.helpers.support import (
    any_view,
    assert_conv,
    h100_executable,
    needs_cudnn,
    problem_of,
    random_array,
    script_output,
)

gpu = pytest.mark.gpu


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNBIND_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def tuning(caplog):
    caplog.set_level(logging.INFO, "dnnbind")
    with db.options(device="cuda", autotune=True):
        yield caplog


def tuned(fast, wrong="nothing", platform="a GPU", fails=None, **options):
    """Return (the executable, the candidates that ran). Engines whose name has `fast` in it win."""
    ran = []

    def harness(problem, workspace_bytes):
        if fails:
            raise fails
        return types.SimpleNamespace(
            microseconds=lambda built, calls: ran.append(built) or 9 - 8 * (fast in built.engine),
            results=lambda built: [
                np.array([hash(built.engine) % 2**20 if wrong in built.engine else 0])
            ],
        )

    x, w = (db.TensorSpec(s, "float16", "NHWC") for s in ((8, 16, 64, 64), (16, 16, 3, 3)))
    problem = problem_of(db.conv2d, x, w, padding=1, activation="relu")
    policy = Policy(autotune=True, **options)
    return h100_executable(problem, policy, Tuner(platform, harness)), ran


@needs_cudnn
@pytest.mark.usefixtures("empty_cache")
class TestTheChoice:
    @pytest.mark.parametrize("fast", ["direct", "NHWC fused", "NCHW"])
    def test_the_fastest_wins_and_is_remembered(self, fast, caplog):
        caplog.set_level(logging.INFO, "dnnbind")
        executable, ran = tuned(fast)
        assert fast in executable.engine
        assert f"{executable.engine} takes 1.0 us" in caplog.text
        assert any("epilogue kernel" in built.outline[0] for built in ran)
        again, ran = tuned("another")
        assert (again.engine, ran) == (executable.engine, [])
        assert "remembered" in "\n".join(again.explain())

    @pytest.mark.parametrize("change", [{"platform": "another"}, {"workspace_limit": 1 << 29}])
    def test_a_choice_holds_only_for_its_platform_and_options(self, change):
        tuned("direct")
        assert "NCHW" in tuned("NCHW", **change)[0].engine

    def test_a_winner_with_a_wrong_result_is_passed_over(self, caplog):
        assert tuned("direct", wrong="direct")[0].engine.startswith("cudnn")
        assert "no other route agrees with direct" in caplog.text

    def test_a_reference_with_a_wrong_result_is_outvoted(self):
        usual = tuned("nothing", platform="another")[0].engine
        assert tuned("direct", wrong=usual)[0].engine.startswith("direct")

    @pytest.mark.parametrize("trouble", [{"wrong": ""}, {"fails": MemoryError("full")}])
    def test_failed_tuning_falls_back_on_the_heuristic_and_remembers_nothing(self, trouble):
        assert tuned("NCHW", **trouble)[0].engine.endswith("NHWC fused")
        assert "choice" not in {entry.kind for entry in disk_cache.entries()}

    def test_another_failure_is_raised(self):
        with pytest.raises(db.LibraryNotFoundError):
            tuned("NCHW", fails=db.LibraryNotFoundError("no NVRTC"))

    def test_tuning_respects_the_engine_and_the_workspace_limit(self):
        _, ran = tuned("NCHW", engine="cudnn", workspace_limit=1 << 20)
        assert max(built.workspace_bytes for built in ran) <= 1 << 20
        assert all(built.engine.startswith("cudnn") for built in ran)


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8"])
def test_results_agree_only_up_to_rounding(dtype):
    values = np.linspace(0, 100, 600_000).astype(dtype)
    assert agree(values, values + 1 if dtype == "uint8" else np.nextafter(values, 200), False)
    for wrong in (97, np.nan, np.inf)[: 1 if dtype == "uint8" else 3]:
        other = values.copy()
        other[-1] = wrong
        assert not agree(values, other, tf32=False)
        assert not agree(other, values, tf32=False)


@pytest.mark.parametrize("dtype", ["bool", "int64", "float64"])
def test_a_large_kernels_noise_gives_pixels_that_tell_candidates_apart(dtype):
    image, kernel = (
        packed_spec(s, np.dtype(d), None) for s, d in (((4000,), "uint8"), ((961,), dtype))
    )
    with db.options(device="cpu"):
        result = db.filter2d(
            noise(image, 0, 0).reshape(50, 80), noise(kernel, 1, 961).reshape(31, 31)
        )
    assert len(np.unique(result.numpy())) > 30


def test_the_cpu_ignores_autotune():
    with db.options(device="cpu", autotune=True):
        assert db.conv1d([[[1.0, 2.0]]], [[[1.0, 10.0]]]).item() == 21


@gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3000, 3012))
def test_random_problems_are_right_and_their_candidates_agree(seed, kind, tuning):
    call = random_call(kind, seed)
    arrays = {name: any_view(call.rng, array) for name, array in call.arrays.items()}
    call.check(call.operation(**arrays, **call.keywords, out=any_view(call.rng, call.start)))
    assert "agrees with" in tuning.text or "no two routes within" in tuning.text or not tuning.text
    assert not [record for record in tuning.records if record.levelno > logging.INFO]


@gpu
def test_a_filter_is_tuned_among_tiles(tuning, empty_cache):
    image = np.arange(60 * 80 * 3).astype("uint8").reshape(60, 80, 3)
    assert np.array_equal(db.filter2d(image, [[0, 0, 1]], border="wrap"), np.roll(image, -1, 1))
    assert "agrees with direct" in tuning.text


@gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_workspace_limit_holds_and_all_memory_is_the_allocators(layout, tuning, empty_cache):
    rng, sizes = np.random.default_rng(0), []
    x, w = (random_array(rng, s, "float16") for s in ((8, 64, 56, 56), (64, 64, 3, 3)))
    views = [db.asarray(array).to(layout=layout) for array in (x, w)]

    def allocator(nbytes, device_index, stream_ptr):
        sizes.append(nbytes)
        block = db.bindings.cuda.malloc(nbytes)
        return block.ptr, block

    used = db.memory_info().used
    with db.options(workspace_limit=1 << 20, allocator=allocator):
        y = db.conv2d(*views, padding=1)
    assert "agrees with" in tuning.text
    assert [n for n in sizes if n > 1 << 20] == [x.nbytes] * 3  # a scratch x and y, and the result
    assert db.memory_info().used <= used
    assert_conv(y, x, w, padding=1)


@gpu
def test_deterministic_ignores_autotune(tuning, empty_cache):
    x, w = db.zeros((2, 32, 20, 20)), db.zeros((32, 32, 3, 3))
    db.conv2d(x, w)
    tuning.clear()
    with db.options(deterministic=True):
        assert "tuning:" not in db.plan(db.conv2d, x, w).explain()
    assert not tuning.text


@gpu
def test_tuning_works_inside_a_capture(tuning, empty_cache):
    w = db.full((4, 4, 3, 3), 1)
    graph = db.capture(lambda x: db.conv2d(x, w), db.zeros((1, 4, 9, 11)))
    assert "agrees with" in tuning.text
    assert graph(db.full((1, 4, 9, 11), 2))[0, 0, 0].tolist() == [72] * 9


@gpu
def test_a_second_process_tunes_and_compiles_nothing_unless_the_files_are_damaged(empty_cache):
    code = """
    import logging, sys, dnnbind as db
    from dnnbind.bindings.cudnn._engines import Engine
    logging.basicConfig(level="DEBUG", stream=sys.stdout)
    build = Engine.build
    Engine.build = lambda e: (e.compiles_at_run_time and print("compiling"), build(e))[1]
    db.configure(device="cuda", autotune=True)
    for x, w, groups in ((1, 3, 99, 99), (3, 3, 3, 3), 1), ((8, 64, 40, 40), (64, 1, 3, 3), 64):
        x, w = (db.full(shape, 1, dtype="float16", layout="NHWC") for shape in (x, w))
        print("result", db.conv2d(x, w, groups=groups, activation="relu6")[0, 0, 0, 0].item())
    """
    first, second = script_output(code), script_output(code)
    for entry in disk_cache.entries():
        entry.path.write_bytes(entry.path.read_bytes()[:-9])
    for output, is_new in ((first, True), (second, False), (script_output(code), True)):
        assert output.count("result 6.0") == 2
        assert ("compiling" in output, output.count(":tuned ")) == (is_new, 2 * is_new)
