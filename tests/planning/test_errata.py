"""What changes with the card and with cuDNN's version: bans, rankings, padding and bfloat16."""

import itertools
import types

import pytest

import dnnbind as db
from dnnbind._backends.cuda.cudnn import errata
from dnnbind._backends.cuda.cudnn.lowering import LayoutVariant, StagingPlan
from dnnbind._backends.cuda.ops.conv.split import fits_cudnn
from dnnbind._backends.cuda.planning.autotune import Tuner
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._core.options import Policy
from dnnbind.bindings import cublas
from dnnbind.bindings.cudnn import _errata
from dnnbind.bindings.cudnn._engines import Engine
from tests.helpers.cards import A100, H100, OTHER_CARDS, RTX_4090, T4
from tests.helpers.support import (
    CONVOLUTIONS,
    described,
    executable,
    needs_cudnn,
    no_kernel,
    problem_of,
    require_measured_cudnn,
)

pytestmark = needs_cudnn
PASSES = "fprop", "fused", "dgrad", "wgrad"


def layer(kind, rank=2, dtype="float16", padding=1, batch=1):
    """Return one pass of a layer of 128 channels. The `padding` must add up to 2 on each axis."""
    shapes = (batch, 128, *(8, 32, 32)[-rank:]), (128, 128, *[3] * rank)
    x, w = (db.TensorSpec(shape, dtype, "NHWC") for shape in shapes)
    if kind == "dgrad":
        return problem_of(db.conv_backward_data, x, w, x.shape, padding=padding)
    if kind == "wgrad":
        return problem_of(db.conv_backward_filter, x, x, w.shape, padding=padding)
    epilogue = {"residual": x, "activation": "relu"} if kind == "fused" else {}
    return problem_of(CONVOLUTIONS[rank], x, w, padding=padding, **epilogue)


def variants(card, problem, **changes):
    offered = described(card).cudnn()._replace(**changes).candidates(problem, Report())
    return {each.staging.variant for each in offered}


@pytest.mark.parametrize(
    ("kind", "rank", "engine", "sm", "version", "cublas_version", "is_banned"),
    [
        ("dgrad", 3, 23, 80, 90100, 130100, True),
        ("dgrad", 3, 23, 90, 100000, 130100, True),
        ("dgrad", 2, 23, 80, 91901, 130100, False),
        ("wgrad", 3, 23, 80, 91002, 130100, False),
        ("fprop", 3, 23, 80, 90701, 130100, False),
        ("fprop", 3, 23, 80, 90800, 130100, True),
        ("fused", 3, 23, 80, 91400, 130100, True),
        ("fprop", 3, 23, 80, 91500, 130100, False),
        ("fprop", 2, 23, 80, 91002, 130100, False),
        ("fprop", 2, 5, 86, 92300, 130100, False),
        ("fprop", 2, 5, 86, 92301, 130100, True),
        ("fused", 2, 5, 86, 92301, 130100, False),
        ("fprop", 2, 5, 86, 92400, 130100, False),
        ("fprop", 2, 58, 120, 92300, 130600, True),
        ("dgrad", 1, 63, 120, 92900, 120901, True),
        ("wgrad", 2, 63, 120, 92300, 130600, True),
        ("fprop", 2, 63, 120, 92300, 130600, False),
        ("fused", 2, 58, 120, 92300, 130600, False),
        ("fused", 2, "cublas", 120, 92300, 130600, True),
        ("fused", 2, "cublas", 120, 92300, 130601, False),
        ("fprop", 2, 58, 120, 92200, 130600, False),
        ("fprop", 2, 58, 100, 92300, 130600, False),
        ("fprop", 2, 58, 120, 92300, 130601, False),
        ("wgrad", 2, 20, 90, 91901, 130100, False),  # as the padding is even
    ],
)
def test_a_ban_holds_only_under_its_conditions(
    kind, rank, engine, sm, version, cublas_version, is_banned, monkeypatch
):
    monkeypatch.setattr(cublas, "version", lambda: cublas_version)
    library = described(H100).cudnn()._replace(sm=sm, version=version)
    staging = StagingPlan(layer(kind, rank), LayoutVariant(True, fused=kind == "fused"))
    engine = types.SimpleNamespace(index=engine, calls_cublas=engine == "cublas")
    assert bool(errata.erratum_for(library, staging, engine)) == is_banned


@pytest.mark.parametrize("card", [A100, RTX_4090], ids=str)
def test_cudnns_first_choice_is_refused_with_its_reason_and_source(card):
    require_measured_cudnn()
    route, refusal, *_ = (
        line for line in executable(card, layer("dgrad", 3)).explain() if "cudnn engine" in line
    )
    assert route.startswith("route: cudnn engine 22,")
    assert refusal.startswith("refused: cudnn engine 23, NHWC: is reported to be faulty")
    assert "PyTorch" in refusal


def test_the_disk_brings_no_banned_engine_back(tmp_path, monkeypatch):
    """Both the tuned choice and the plan are stored before the ban is known."""
    require_measured_cudnn()
    monkeypatch.setenv("DNNBIND_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Engine, "compiles_at_run_time", property(lambda self: self.index == 23))
    harness = types.SimpleNamespace(
        microseconds=lambda built, calls: 9 - 8 * ("engine 23," in built.engine),
        results=lambda built: [],
    )

    def tuned():
        tuner = Tuner("a GPU", lambda *_: harness)
        return executable(A100, layer("dgrad", 3), Policy(autotune=True), tuner).engine

    with monkeypatch.context() as earlier:
        earlier.setattr(_errata, "ERRATA", ())
        assert "engine 23," in tuned()
    assert {file.suffix for file in tmp_path.iterdir()} == {".choice", ".plan"}
    assert "engine 23," not in tuned()


@pytest.mark.parametrize("card", [H100, *OTHER_CARDS], ids=str)
def test_where_nothing_was_measured_the_ranking_is_cudnns(card):
    library = described(card).cudnn()
    assert library.is_measured == (card is H100 and library.version // 100 == 919)
    for kind, dtype, batch in itertools.product(PASSES, ("float16", "float32"), (1, 64)):
        problem = layer(kind, dtype=dtype, batch=batch)
        offered = library._replace(is_measured=False).candidates(problem, Report())
        _, first_variant = next(itertools.groupby(offered, lambda each: each.staging))
        ranks = [each.engine.rank for each in first_variant]
        assert ranks == [f"choice {n}" for n in range(len(ranks))]


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("card", OTHER_CARDS, ids=str)
def test_no_untested_engine_sees_uneven_padding(card, kind):
    problem = layer(kind, padding=[1, (0, 2)])
    assert all(variant.padded for variant in variants(card, problem))
    assert "no engine has been tested" in "".join(executable(card, problem).explain())
    assert not executable(card, layer(kind)).engine.endswith("padded")


@pytest.mark.parametrize("kind", PASSES)
def test_the_tested_engines_take_uneven_padding_but_for_wgrad(kind):
    require_measured_cudnn()
    problem = layer(kind, padding=[1, (0, 2)])
    assert executable(H100, problem).engine.endswith("padded") == (kind == "wgrad")
    assert all(variant.padded for variant in variants(H100, problem, is_measured=False))


@pytest.mark.parametrize("kind", PASSES)
def test_bfloat16_goes_through_float32_before_ampere_and_is_rounded_once(kind):
    kernels = []

    def note(file, name, generated=""):
        kernels.append(name)
        return no_kernel(file, name)

    problem = layer(kind, dtype="bfloat16")
    assert executable(T4, problem, compiler=note).engine.endswith("NHWC widened")
    # The first dtype in a kernel's name is that of its result.
    results = [name.count("bfloat16", 0, name.index("float32")) for name in kernels]
    assert results == [0, 0, 1]
    assert not any(variant.widened for variant in variants(A100, problem))


def test_cudnn_gets_no_float32_copy_of_more_than_2_gib():
    assert fits_cudnn(layer("fprop", dtype="bfloat16", batch=3000), T4.sm)
    assert not fits_cudnn(layer("fprop", dtype="bfloat16", batch=4096), T4.sm)
