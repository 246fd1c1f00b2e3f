"""`Model`, `InferenceSession`, the back end, and the command line."""

import re
import unittest
import warnings

import numpy as np
import onnx
import onnx.backend.test
import pytest
import torch
from onnx import helper

import dnnbind as db
from dnnbind.onnx import backend
from tests.helpers.support import any_view, run_python, script_output
from tests.onnx.models import assert_agree, floats, parse, peer

RNG = np.random.default_rng(0)
PROTO = parse(
    """(float[N, 3] x, int64[N] ids) => (float[3, N] y, int64[2] shape) {
        rows = Gather(table, ids)  sum = Add(x, rows)  y = Transpose(sum)  shape = Shape(y)
    }""",
    table=floats(RNG, 4, 3),
)
FEED = {"x": floats(RNG, 2, 3), "ids": np.int64([3, 0])}
EXPECTED = peer(PROTO).run(None, FEED)


def test_any_arrays_by_position_or_by_name(device):
    model, (x, ids) = db.onnx.load(PROTO), FEED.values()
    theirs = torch.from_numpy(x).to(device if torch.cuda.is_available() else "cpu")
    for array in (x, x.tolist(), theirs, any_view(RNG, x), db.asarray(x, device="cpu")):
        for results in (model(array, ids), model(array, ids=[3, 0]), model(ids=ids, x=array)):
            assert type(results) is tuple
            assert [each.device for each in results] == [db.Device(device)] * 2
            assert_agree(results, EXPECTED)


def test_a_model_keeps_the_device_that_it_was_loaded_for(device):
    model = db.onnx.load(PROTO, device="cpu")
    assert model(**{name: db.asarray(x) for name, x in FEED.items()})[0].device == "cpu"


def test_inputs_and_outputs_are_as_declared():
    model = db.onnx.load(PROTO, dtype="float16")
    described = [(each.name, each.shape, each.dtype) for each in (*model.inputs, model.outputs[0])]
    assert described == [("x", ("N", 3), "float32"), ("ids", ("N",), "int64"), ("y", (3, "N"), "f")]


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"z": FEED["x"]}, ValueError, r"no input 'z'. It expects x: float32 \(N, 3\); ids: int64"),
        ({"ids": None}, ValueError, "did not get 'ids'"),
        ({"x": np.zeros((2, 3))}, TypeError, r"expects x: float32 \(N, 3\), but got float64"),
        ({"ids": [0.5, 1]}, TypeError, "expects ids: int64"),
        ({"x": FEED["x"][0]}, ValueError, r"\(N, 3\), but got shape \(3,\)"),
        ({"x": FEED["x"].T}, ValueError, r"\(N, 3\), but got shape \(3, 2\)"),
        ({"ids": [0, 1, 2]}, ValueError, "Add node 'sum': .*broadcast"),
    ],
)
def test_a_wrong_input_names_what_is_expected(changes, kind, words):
    feed = {name: x for name, x in (FEED | changes).items() if x is not None}
    with pytest.raises(kind, match=words):
        db.onnx.load(PROTO)(**feed)


def test_a_session_answers_as_onnx_runtimes_does(device):
    proto = onnx.ModelProto.FromString(PROTO.SerializeToString())
    helper.set_model_props(proto, {"labels": "cat,dog"})
    proto.producer_name, proto.model_version, proto.doc_string = "maker", 3, "what it does"
    theirs = peer(proto)
    ours = db.onnx.InferenceSession(proto.SerializeToString(), None, providers=["Tensorrt"])
    for names in (None, [], ["shape", "y"]):
        results = ours.run(names, FEED)
        assert all(type(each) is np.ndarray and each.flags.c_contiguous for each in results)
        assert_agree(results, theirs.run(names, FEED))
    for method in ("get_inputs", "get_outputs"):
        wanted = [(each.name, each.type, each.shape) for each in getattr(theirs, method)()]
        assert getattr(ours, method)() == wanted
    for name, value in ours.get_modelmeta()._asdict().items():
        assert getattr(theirs.get_modelmeta(), name) == value
    assert ("CUDAExecutionProvider" in ours.get_providers()) == (device != "cpu")
    with pytest.raises(ValueError, match=r"no output 'z'; its outputs are \['y', 'shape'\]"):
        ours.run(["z"], FEED)


def test_onnxs_runner_takes_the_back_end():
    with warnings.catch_warnings(action="ignore"):
        runner = onnx.backend.test.BackendTest(backend).include("^test_(if|gemm_all_attributes)_c")
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(
        runner.test_cases["OnnxBackendNodeModelTest"]
    ).run(result)
    assert result.wasSuccessful()
    assert result.testsRun - len(result.skipped) >= 2 * (1 + db.cuda_available())


def test_the_back_end_runs_nodes_and_models():
    node = helper.make_node("Softmax", ["x"], ["y"])
    x = np.zeros((1, 2, 2), "float32")
    assert backend.run_node(node, [x]).y.max() == 0.5
    assert backend.run_node(node, [x], opset_version=11)["y"].max() == 0.25
    assert_agree(backend.run_model(PROTO, FEED, "CPU"), EXPECTED)
    assert backend.is_compatible(PROTO)
    assert not backend.is_compatible(parse("(float[2, 2] x) => (float y) { y = Det(x) }"))
    assert backend.supports_device("CUDA") == db.cuda_available()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(PROTO, "m.onnx")
    for name, x in FEED.items():
        np.save(f"{name}.npy", x)


def command(text):
    return run_python("-m", "dnnbind", "run", *text.split())


def test_the_command_runs_times_and_saves(folder, device):
    done = command(f"m.onnx x=x.npy --output out.npz ids=ids.npy --explain --device {device}")
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"output y: float32 \(3, 2\)\n.*\nload: .*\nfirst .*\nlater ", done.stdout)
    assert "launches:" in done.stdout
    assert_agree(np.load("out.npz").values(), EXPECTED)


def test_the_command_fills_in_random_inputs(folder):
    done = command("m.onnx --shape x=5x3 --dtype float16 --device cpu")
    assert "input ids: int64 (5,), random\noutput y: float32 (3, 5)" in done.stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("none.onnx", "No such file"),
        ("m.onnx x=m.onnx", "m.onnx is not a whole .npy file"),
        ("m.onnx x.npy", "NAME=FILE.npy"),
        ("m.onnx --shape z=1", "no input 'z'"),
        ("m.onnx --shape x=2,3", "not a shape"),
    ],
)
def test_a_wrong_command_fails_with_one_line(text, words, folder):
    done = command(f"{text} --device cpu")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert words in done.stderr


def test_without_onnx_the_error_says_what_to_install():
    code = """
        import sys
        sys.modules["onnx"] = None
        import dnnbind as db
        try:
            db.onnx
        except ImportError as error:
            print(error)
    """
    assert "pip install onnx" in script_output(code)
