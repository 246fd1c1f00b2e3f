"""Planning and compiling for six cards that no test runs on, with the real cuDNN and NVRTC."""

import collections
import functools
import itertools
import random
import re
import types

import pytest

import dnnbind as db
from dnnbind._backends.cuda.jit.compile import kernel_files, machine_code, own_architecture
from dnnbind._core.options import Policy
from dnnbind._verify.convolutions import LAYERS, SMALL
from dnnbind.bindings import cublas, cudnn
from dnnbind.bindings.cuda._kernel import compile_kernel
from tests.helpers.cards import H100, OTHER_CARDS
from tests.helpers.cubin import resources
from tests.helpers.random_calls import random_problem
from tests.helpers.support import CONVOLUTIONS, FLOATS, executable, needs_cudnn, problem_of
from tests.planning.test_kernels import sample_direct_problems, sample_problems

pytestmark = needs_cudnn
each_card = pytest.mark.parametrize("card", OTHER_CARDS, ids=str)

# x, w and the window of layers that random ones seldom resemble.
NETWORK_LAYERS = (
    ((1, 128, 8, 32, 32), (128, 128, 3, 3, 3), {"padding": 1}),
    ((32, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((32, 256, 56, 56), (64, 256, 1, 1), {}),
    ((32, 96, 56, 56), (96, 1, 3, 3), {"stride": 2, "padding": "same", "groups": 96}),
    ((8, 2048, 2048), (2048, 1, 4), {"padding": [(3, 0)], "groups": 2048}),
)
# What every one of these cards allows a block that does not opt in to more.
REGISTERS, STATIC_SHARED_BYTES = 65536, 48 << 10
# Of each kernel template, a card compiles the instance with the largest block, and so many others.
SAMPLED_INSTANCES = 1


def is_banned(card, kind, rank, engine):
    """PyTorch's rules, as it states them, for an engine that is not fused."""
    version = cudnn.version()
    old_cublas = card.sm == 120 and version >= 92300 and cublas.version() < 130601
    return {
        ("fprop", 5): 92301 <= version < 92400,
        ("fprop", 23): rank == 3 and 90800 <= version < 91500,
        ("dgrad", 23): rank == 3,
        ("fprop", 58): old_cublas,
        ("dgrad", 63): old_cublas,
        ("wgrad", 63): old_cublas,
    }.get((kind, engine), False)


@functools.cache
def layers(card):
    """Return `NETWORK_LAYERS`, and random layers that differ from card to card."""
    found = list(NETWORK_LAYERS)
    for seed, sizes in enumerate([SMALL] * 9 + [*LAYERS] * 2, 100 * card.sm):
        _, x, w, window = random_problem(seed, sizes)
        names = "stride", "padding", "dilation", "groups", "flip"
        found.append((x.shape, w.shape, {name: window[name] for name in names}))
    return found


def convolutions(card, dtype):
    """Yield each pass of each layer, with cuDNN's name for it."""
    rng = random.Random(f"{card} {dtype}")
    for x_shape, w_shape, window in layers(card):
        spec = functools.partial(db.TensorSpec, dtype=dtype, layout=rng.choice(["NCHW", "NHWC"]))
        x, w, convolve = spec(x_shape), spec(w_shape), CONVOLUTIONS[len(x_shape) - 2]
        yield "fprop", (plain := problem_of(convolve, x, w, **window))
        y, bias = spec(plain.result.shape), db.TensorSpec(w_shape[:1], dtype)
        epilogue = {"bias": bias, "residual": y, "activation": rng.choice(["relu", "silu"])}
        yield "fprop", problem_of(convolve, x, w, **window, **epilogue)
        yield "dgrad", problem_of(db.conv_backward_data, y, w, x_shape, **window)
        beta = {"beta": rng.choice([0, 1]), "out": w}
        yield "wgrad", problem_of(db.conv_backward_filter, x, y, w_shape, **window, **beta)


@each_card
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_convolution_has_a_plan_and_no_banned_engine(dtype, card):
    policies = Policy(engine="cudnn"), Policy(engine="cudnn", deterministic=True), Policy(tf32=True)
    for (kind, problem), policy in zip(convolutions(card, dtype), itertools.cycle(policies)):
        routes = [line for line in executable(card, problem, policy).explain() if "route:" in line]
        chosen = re.findall(r"cudnn engine (\d+), \w+( fused)?", " ".join(routes))
        assert chosen or policy.engine == "auto"
        rank = len(problem.x.shape) - 2
        assert not any(is_banned(card, kind, rank, int(n)) for n, fused in chosen if not fused)


@functools.cache
def chosen_kernels(card):
    """Plan every operation. Returns {file: {(name, generated source): its largest block}}."""
    kernels = collections.defaultdict(collections.Counter)
    kernels["planning/hold.cu"]["hold", ""] = 1

    def compiler(file, name, generated=""):
        def launcher(blocks, threads, *_):
            kernels[file] |= {(name, generated): threads}
            return types.SimpleNamespace(run=None)

        return types.SimpleNamespace(_spilled_bytes=0, _launcher=launcher)

    every_pass = (problem for dtype in FLOATS for _, problem in convolutions(card, dtype))
    for problem in (*sample_problems(), *every_pass):
        executable(card, problem, compiler=compiler)
    for problem in sample_direct_problems():
        if card.sm >= 80 or not getattr(problem, "is_compiled", False):  # the implicit GEMM's
            executable(card, problem, Policy(engine="direct"), compiler=compiler)
    return kernels


def sampled(blocks, rng):
    """Yield each template's instance with the largest block, and a sample of the others."""
    templates = collections.defaultdict(list)
    for name, generated in sorted(blocks):
        templates[name.partition("<")[0]].append((name, generated))
    for instances in templates.values():
        rng.shuffle(instances)
        yield from {max(instances, key=blocks.get), *instances[:SAMPLED_INSTANCES]}


@each_card
def test_every_file_of_kernels_compiles_and_fits(card):
    """A file that this card never uses is compiled as the H100 uses it, if it can be."""
    for file in itertools.filterfalse(own_architecture, kernel_files()):
        blocks = chosen_kernels(card)[file] or chosen_kernels(H100)[file]
        assert blocks, f"no sample problem uses {file}"
        for name, generated in sampled(blocks, random.Random(f"{card} {file}")):
            needs = resources(*machine_code(file, name, generated, f"sm_{card.sm}"))
            threads, reserved = (
                blocks[name, generated],
                card.reserved_shared_bytes * (card.sm >= 90),
            )
            assert threads <= min(needs.max_threads, card.threads_per_multiprocessor), name
            # Registers go to whole warps, eight a thread at a time.
            assert -(-threads // 32) * 32 * -(-needs.registers // 8) * 8 <= REGISTERS, name
            assert needs.shared_bytes <= STATIC_SHARED_BYTES + reserved, name


@each_card
def test_a_cubin_tells_its_resources(card):
    source = """
        __global__ void __launch_bounds__(96) f(float* x) {
          __shared__ float tile[1000];
          float kept[64];
          for (int i = 0; i < 64; ++i) tile[int(x[i])] = kept[i] = x[100 * i + threadIdx.x];
          __syncthreads();
          for (int i = 0; i < 64; ++i) x[i] = tile[int(kept[i])];
        }
    """
    needs = resources(*compile_kernel(source, "f", f"sm_{card.sm}"))
    assert needs.max_threads == 96
    assert needs.shared_bytes == 4000 + card.reserved_shared_bytes * (card.sm >= 90)
    assert 64 < needs.registers < 256
