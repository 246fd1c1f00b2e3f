"""The benchmarks' plain networks, compiled, against their PyTorch modules."""

import pytest

import dnnbind as db
from benchmarks.networks import modules
from benchmarks.networks.plain import NETWORKS


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", list(NETWORKS))
def test_a_compiled_network_matches_pytorch(name, dtype, device):
    if name != "unet":
        pytest.importorskip("timm")
    size = 32 if name == "unet" else 64
    # The module stays on the CPU, where any build of PyTorch runs.
    module = modules.seeded_module(name, "cpu", dtype, size)
    images = modules.images(2, size, "cpu", dtype)
    weights = {key: db.asarray(w, device=device) for key, w in modules.weights_of(module).items()}
    compiled = db.compile(NETWORKS[name].bind(weights), freeze=True)
    expected = modules.reference(module, images)

    first = compiled(db.asarray(images, device=device))
    swapped = compiled(db.asarray(images.flip(0), device=device))

    modules.check_result(first.numpy(), expected)
    modules.check_result(swapped.numpy(), expected.flip(0))
    with pytest.raises(SystemExit, match="wrong result"):  # the output depends on the input
        modules.check_result(swapped.numpy(), expected)
