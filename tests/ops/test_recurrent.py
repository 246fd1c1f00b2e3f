"""Recurrent layers, against PyTorch, ONNX Runtime and a plain loop in float64."""

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.recurrent import GATES, USUAL, looped
from tests.helpers.support import (
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    h100_executable,
    kernels_of,
    needs_cudnn,
    numpy_dtype,
    problem_of,
    random_array,
)
from tests.onnx.models import one_node, peer

pytestmark = pytest.mark.usefixtures("device")

CELLS = {
    "lstm": (db.lstm, {}),
    "gru": (db.gru, {}),
    "early_gru": (db.gru, {"reset_after": False}),
    "rnn": (db.rnn, {}),
}
DIRECTIONS = ("forward", "reverse", "bidirectional")

each_cell = pytest.mark.parametrize("cell", CELLS)
each_direction = pytest.mark.parametrize("direction", DIRECTIONS)


def random_layer(cell, direction="bidirectional", sizes=(5, 6, 7, 37), dtype="float32", seed=0):
    """Return the operation, all of its arrays, and its keywords. `sizes` are T, B, I and H."""
    (operation, keywords), rng = CELLS[cell], np.random.default_rng(seed)
    (steps, batch, inputs, units), passes = sizes, 1 + (direction == "bidirectional")
    gates, state = (passes, GATES[operation] * units), (passes, batch, units)
    shapes = {"x": (steps, batch, inputs), "w": (*gates, inputs), "r": (*gates, units)}
    shapes |= {"bias": gates, "h": state}
    if operation is db.lstm:
        shapes |= {"c": state, "peepholes": (passes, 3 * units)}
    elif operation is db.gru:
        shapes["recurrent_bias"] = gates
    scales = {"w": max(inputs, 1) ** -0.5, "r": 0.5 * max(units, 1) ** -0.5}
    arrays = {
        name: (scales.get(name, 0.7) * rng.standard_normal(shape)).astype(numpy_dtype(dtype))
        for name, shape in shapes.items()
    }
    arrays["lengths"] = rng.integers(1, max(steps, 1) + 1, batch, "int32")
    return operation, arrays, keywords | {"direction": direction}


def assert_results(results, expected, dtype="float32"):
    assert isinstance(results, tuple)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, dtype, 1)


def check(operation, arrays, keywords):
    expected = looped(operation, arrays, **keywords)
    assert_results(operation(**arrays, **keywords), expected, arrays["x"].dtype.name)


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_against_pytorch(cell, direction):
    operation, arrays, keywords = random_layer(cell, direction)
    arrays.pop("peepholes", None)
    given = {name: torch.from_numpy(as_float64(array)) for name, array in arrays.items()}
    given.setdefault("recurrent_bias", 0 * given["bias"])
    module = getattr(torch.nn, cell.upper())(7, 37, bidirectional=direction != "forward").double()
    names = {"weight_ih": "w", "weight_hh": "r", "bias_ih": "bias", "bias_hh": "recurrent_bias"}
    for name, parameter in module.requires_grad_(False).named_parameters():
        parameter.copy_(given[names[name.partition("_l0")[0]]][int(name.endswith("reverse"))])
    packing, is_lstm = torch.nn.utils.rnn, cell == "lstm"
    x = packing.pack_padded_sequence(given["x"], given["lengths"], enforce_sorted=False)
    y, last = module(x, (given["h"], given["c"]) if is_lstm else given["h"])
    y, _ = packing.pad_packed_sequence(y, total_length=5)
    assert_results(operation(**arrays, **keywords), (y, *last) if is_lstm else (y, last))


def by_onnx_runtime(operation, arrays, direction, clip, reset_after=True, activations=None):
    passes, _, units = arrays["r"].shape
    gates = {db.lstm: [0, 3, 1, 2], db.gru: [1, 0, 2], db.rnn: [0]}[operation]

    def ordered(array, order=gates):
        return array.reshape(passes, len(order), -1)[:, order].reshape(array.shape)

    biases = arrays["bias"], arrays.get("recurrent_bias", 0 * arrays["bias"])
    inputs = [arrays["x"], ordered(arrays["w"]), ordered(arrays["r"])]
    inputs += np.hstack([*map(ordered, biases)]), arrays["lengths"], arrays["h"]
    attributes = {"direction": direction, "hidden_size": units, "clip": clip}
    if operation is db.lstm:
        inputs += arrays["c"], ordered(arrays["peepholes"], [0, 2, 1])
    elif operation is db.gru:
        attributes["linear_before_reset"] = int(reset_after)
    if activations:
        attributes["activations"] = [name.title() for name in activations] * passes
    name, outputs = operation.__name__.upper(), 3 if operation is db.lstm else 2
    model, feed = one_node(name, 14, *inputs, given=len(inputs), outputs=outputs, **attributes)
    y, *last = peer(model).run(None, feed)
    return y.transpose(0, 2, 1, 3).reshape(*arrays["x"].shape[:2], -1), *last


@each_direction
@each_cell
def test_against_onnx_runtime(cell, direction):
    operation, arrays, keywords = random_layer(cell, direction)
    keywords["clip"] = 0.75
    if direction == "reverse" and cell != "early_gru":
        keywords["activations"] = ("tanh", "sigmoid", "relu")[-len(USUAL[operation]) :]
    expected = by_onnx_runtime(operation, arrays, **keywords)
    assert_results(operation(**arrays, **keywords), expected)


@each_direction
@each_cell
def test_random_views(cell, direction):
    rng = np.random.default_rng([list(CELLS).index(cell), DIRECTIONS.index(direction)])
    operation, arrays, keywords = random_layer(cell, direction, (3, 5, 3, 5))
    expected = looped(operation, arrays, **keywords, clip=1.5)
    views = {name: any_view(rng, array) for name, array in arrays.items() if name != "lengths"}
    views["lengths"] = db.asarray(arrays["lengths"][::-1].repeat(2))[::-2]
    assert_results(operation(**views, **keywords, clip=1.5), expected)
    out = tuple(any_out(rng, each.shape, "float32") for each in expected)
    assert operation(**views, **keywords, clip=1.5, out=out) is out
    assert_results(out, expected)


@each_cell
@pytest.mark.parametrize(
    "sizes",
    [
        *[(1, 1, 1, 1), (2, 1, 9, 32), (4, 4, 1, 3), (3, 9, 16, 161), (40, 2, 4, 8)],
        *[(0, 3, 2, 5), (2, 0, 2, 5), (2, 3, 0, 5), (2, 3, 2, 0)],
    ],
    ids=str,
)
def test_sizes(cell, sizes):
    check(*random_layer(cell, sizes=sizes))
    operation, arrays, keywords = random_layer(cell, "forward", sizes)
    check(operation, {name: arrays[name] for name in "xwr"}, keywords)


@pytest.mark.parametrize(
    ("cell", "dtype"), [("lstm", "float16"), ("gru", "bfloat16"), ("early_gru", "float64")]
)
def test_dtypes(cell, dtype):
    operation, arrays, keywords = random_layer(cell, dtype=dtype)
    check(operation, arrays, keywords)
    if dtype != "float64":
        wide = random_array(np.random.default_rng(1), arrays["bias"].shape)
        check(operation, arrays | {"bias": wide}, keywords)


def test_the_state_of_a_half_type_is_not_rounded_between_steps():
    """The cell state grows by 0.25 a step, which float16 would lose beside 1024."""
    x, w, r = (db.zeros(shape, dtype="float16") for shape in ((16, 1, 1), (1, 4, 1), (1, 4, 1)))
    _, _, c = db.lstm(x, w, r, bias=[[0, 30, np.arctanh(0.5), 0]], c=[[[1024.0]]])
    assert c.tolist() == [[[1028]]]


def test_an_activation_with_a_parameter():
    operation, arrays, keywords = random_layer("rnn")
    check(operation, arrays, keywords | {"activations": [("elu", 0.25)]})


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_lengths_are_clamped(dtype):
    limits = np.iinfo(dtype)
    for cell in CELLS:
        operation, arrays, keywords = random_layer(cell)
        arrays["lengths"] = np.array([limits.min, 0, 2, 5, 6, limits.max], dtype)
        check(operation, arrays, keywords)


@each_cell
def test_padding_is_ignored_and_nan_stays_in_its_sample(cell):
    operation, arrays, keywords = random_layer(cell)
    arrays["lengths"][:] = 0, 1, 2, 3, 4, 5
    clean = operation(**arrays, **keywords, clip=2)
    arrays["x"][np.arange(5)[:, None] >= arrays["lengths"]] = np.nan
    arrays["x"][2, 5] = np.nan
    results = [each.numpy() for each in operation(**arrays, **keywords, clip=2)]
    for result, wanted in zip(results, clean, strict=True):
        assert_same(result[:, :5], wanted.numpy()[:, :5])
    assert np.isnan(results[1][:, 5]).all()
    assert_same(results[1][:, 0], arrays["h"][:, 0])


def test_batch_first_stays_batch_first():
    operation, arrays, keywords = random_layer("gru")
    x = db.asarray(arrays["x"].swapaxes(0, 1).copy()).permute([1, 0, 2])
    y, h = operation(**arrays | {"x": x}, **keywords)
    assert y.permute([1, 0, 2]).layout == "NCHW"
    assert_results((y, h), looped(operation, arrays, **keywords))


@pytest.mark.parametrize("prepare", [lambda function: function, db.compile], ids=["eager", "fast"])
def test_a_stream_of_chunks_updates_its_state_in_place(prepare):
    _, arrays, _ = random_layer("lstm", "forward", (8, 2, 4, 8))
    del arrays["lengths"]
    expected = looped(db.lstm, arrays)
    chunks, given = np.split(arrays.pop("x"), 4), {k: db.asarray(v) for k, v in arrays.items()}

    @prepare
    def advance(x):
        return db.lstm(x, **given, out=(db.empty((2, 2, 8)), given["h"], given["c"]))[0]

    y = np.concatenate([advance(db.asarray(chunk)).numpy() for chunk in chunks])
    assert_results((y, given["h"], given["c"]), expected)


@each_cell
def test_plans_graphs_and_compiled_functions(cell):
    operation, arrays, keywords = random_layer(cell, sizes=(6, 5, 16, 8))
    given = {name: db.asarray(array) for name, array in arrays.items()}
    weights = {name: array for name, array in given.items() if name not in ("x", "lengths")}
    keywords["clip"] = 1.25

    def layers(x, lengths):
        """The second layer reads and writes only temporaries, and so is in the CUDA graph."""
        y = operation(x, **weights, lengths=lengths, **keywords)[0]
        return tuple(-each for each in operation(y, **weights, **keywords))

    plan, stream = db.plan(operation, **given, **keywords), db.Stream()
    with db.capture(layers, given["x"], given["lengths"]) as graph:
        functions = graph, db.compile(layers), db.compile(layers, freeze=True)
        for seed in range(1, 4):
            _, fresh, _ = random_layer(cell, sizes=(6, 5, 16, 8), seed=seed)
            changed = {name: db.asarray(fresh[name]) for name in ("x", "lengths")}
            first = looped(operation, arrays | changed, **keywords)
            assert_results(plan(**given | changed, stream=stream), first)
            second = {name: arrays[name] for name in weights} | {"x": first[0]}
            expected = [-each for each in looped(operation, second, **keywords)]
            for function in functions:
                assert_results(function(*changed.values()), expected)


@needs_cudnn
def test_sizes_change_only_the_number_of_launches():
    def problem(steps, batch, units, **keywords):
        shapes = (steps, batch, 9), (1, 3 * units, 9), (1, 3 * units, units)
        return problem_of(db.gru, *(db.TensorSpec(each, "float32") for each in shapes), **keywords)

    assert h100_executable(problem(1000, 2, 8)).launches == 1002
    assert h100_executable(problem(10**6, 2, 8, reset_after=False)).launches == 2 * 10**6 + 2
    assert len(kernels_of([problem(1, 1, 1), problem(7, 3, 100), problem(99, 64, 512)])) == 2


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.zeros((5, 7), "float32")}, ValueError, r"x must be \(T, B, I\).*one sample"),
        ({"w": np.zeros((8, 7), "float32")}, ValueError, r"w must be \(D, 4 \* H, I\)"),
        ({"w": np.zeros((2, 8, 6), "float32")}, ValueError, r"w has shape.*is \(2, 8, 7\)"),
        ({"r": np.zeros((2, 6, 2), "float32")}, ValueError, r"r has shape.*is \(2, 8, 2\)"),
        ({"direction": "forward"}, ValueError, r"r has shape.*is \(1, 8, 2\)"),
        ({"bias": np.zeros((2, 16), "float32")}, ValueError, r"bias has shape.*is \(2, 8\)"),
        ({"h": np.zeros((6, 2), "float32")}, ValueError, r"h has shape.*\(D, B, H\)"),
        ({"c": np.zeros((2, 1, 2), "float32")}, ValueError, r"c has shape.*is \(2, 6, 2\)"),
        ({"peepholes": np.zeros((2, 8), "float32")}, ValueError, r"\(D, 3 \* H\)"),
        ({"lengths": [1, 2]}, ValueError, r"lengths has shape.*is \(6,\)"),
        ({"lengths": np.ones(6)}, TypeError, "lengths must be integers"),
        ({"h": np.zeros((2, 6, 2))}, TypeError, "h is float64, but x is float32"),
        ({"x": np.zeros((5, 6, 7), "int32")}, TypeError, "x is int32, but lstm takes"),
        ({"r": None}, TypeError, "r must be an array"),
        ({"direction": "backward"}, ValueError, "direction must be one of"),
        ({"activations": "tanh"}, TypeError, "a tuple of 3 for lstm"),
        ({"activations": ("tanh",) * 6}, ValueError, "a tuple of 3 for lstm"),
        ({"activations": ("tanh", "tanh", "cosh")}, ValueError, "each entry of activations"),
        ({"clip": 0}, ValueError, "clip must be above 0"),
        ({"clip": np.nan}, ValueError, "clip must be above 0"),
        ({"clip": "1"}, TypeError, "clip must be a real number"),
        ({"out": np.zeros((5, 6, 4), "float32")}, TypeError, "a tuple of 3 arrays"),
    ],
)
def test_bad_arguments(changes, error, message):
    _, arrays, keywords = random_layer("lstm", sizes=(5, 6, 7, 2))
    with pytest.raises(error, match=message):
        db.lstm(**arrays | keywords | changes)


def test_bad_arguments_of_a_gru():
    _, arrays, keywords = random_layer("gru")
    with pytest.raises(TypeError, match="reset_after must be True or False"):
        db.gru(**arrays, **keywords, reset_after="no")
    with pytest.raises(ValueError, match=r"recurrent_bias has shape.*\(D, 3 \* H\)"):
        db.gru(**arrays | {"recurrent_bias": arrays["bias"][:, :37]}, **keywords)
