"""Files as people have them, and what is refused."""

import copy

import numpy as np
import onnx
import pytest
from onnx import helper

import dnnbind as db
from tests.onnx.models import one_node, parse

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n"
W = np.arange(600, dtype="float32").reshape(2, 300)


def dense():
    return parse("(float[N, 2] x) => (float[N, 300] y) { h = MatMul(x, w)  y = Neg(h) }", w=W)


def assert_runs(source):
    np.testing.assert_array_equal(db.onnx.load(source)([[1, 2]])[0], -([[1, 2]] @ W))


@pytest.fixture
def external(tmp_path):
    """The path of a model whose weights lie beside it."""
    (folder := tmp_path / "model").mkdir()
    onnx.save(dense(), folder / "m.onnx", save_as_external_data=True, location="w.bin")
    return folder / "m.onnx"


def test_a_path_bytes_and_a_proto_load_alike(tmp_path, external):
    proto = dense()
    before, data = copy.deepcopy(proto), proto.SerializeToString()
    (path := tmp_path / "modèle 1.json").write_bytes(data)
    for source in (path, str(path), data, bytearray(data), proto, external):
        assert_runs(source)
    assert proto == before


def test_what_other_exporters_write_is_taken():
    proto = dense()
    proto.graph.node.reverse()
    proto.graph.node[0].domain = proto.opset_import[0].domain = "ai.onnx"
    proto.graph.input.append(helper.make_tensor_value_info("w", 1, W.shape))
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    proto.graph.name, proto.ir_version = "", 3
    assert_runs(proto)
    model = db.onnx.load(proto)
    assert (model.inputs, model.outputs[0].shape) == ((("x", (None, 2), "float32"),), None)


def test_sparse_weights_are_filled_in():
    proto = dense()
    del proto.graph.initializer[:]
    stored = (onnx.numpy_helper.from_array(a, "w") for a in (W.ravel()[1:], np.arange(1, 600)))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*stored, W.shape))
    assert_runs(proto)


def test_the_links_of_a_hubs_cache_are_followed(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name, blob in (("m.onnx", "1a"), ("w.bin", "2b")):
        (snapshot / name).symlink_to(external.with_name(name).rename(external.with_name(blob)))
    assert_runs(snapshot / "m.onnx")


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "is empty"), (LFS_POINTER, "Git LFS pointer"), (b"<html>404</html>", "not an ONNX")],
)
def test_a_bad_file_is_named_with_its_cause(data, cause, tmp_path):
    (path := tmp_path / "bad.onnx").write_bytes(data)
    with pytest.raises(ValueError, match=rf"bad\.onnx .*{cause}"):
        db.onnx.load(path)


def test_a_file_that_is_cut_anywhere_is_an_error():
    proto = parse("(float[1] x) => (float[1] y) { y = Add(x, w) }", w=np.float32([1]))
    del proto.opset_import[1]
    data = proto.SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(ValueError, match="cut short"):
            db.onnx.load(data[:length])


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "is missing"), (b"\0" * 99, "is cut short"), (LFS_POINTER, "Git LFS")],
)
def test_bad_external_data_is_named_with_its_cause(data, cause, external):
    weights = external.with_name("w.bin")
    weights.unlink() if data is None else weights.write_bytes(data)
    with pytest.raises(ValueError, match=rf"m\.onnx .*'w\.bin', which.* {cause}"):
        db.onnx.load(external)


def test_external_data_needs_a_path(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    with pytest.raises(ValueError, match="only if the model is loaded from its path"):
        db.onnx.load(external.read_bytes())


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(way, external, tmp_path):
    outside = external.with_name("w.bin").rename(tmp_path / "w.bin")
    external.with_name("link.bin").symlink_to(outside)
    proto = onnx.load(external, load_external_data=False)
    location = {"parent": "../w.bin", "absolute": str(outside), "link": "link.bin"}[way]
    proto.graph.initializer[0].external_data[0].value = location
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        db.onnx.load(external)


def test_one_error_lists_all_that_is_refused():
    text = """(float[2, 2] x, bool c, string[1] s) => (float y) {
        a = Det(x)  b = Det(x)  d = local.Mystery(a)
        e = Resize<mode = "lanczos">(x, , x)
        f = Relu<slope = 2.0>(x)
        g = Cast<to = 22>(x)
        h, i, j = LSTM<input_forget = 1>(x, x, x)
        k, l = GRU<activations = ["Affine", "Tanh"]>(x, x, x)
        m = MaxPool<kernel_shape = [2], pads = [1, 0], auto_pad = "VALID">(x)
        n = Dropout(x, , on)
        y = If(c) <
            then_branch = p () => (float t) { t = BitCast<to = 6>(x) },
            else_branch = q () => (float t) { t = Identity(a) }
        >
    }"""
    with pytest.raises(db.NotSupportedError) as caught:
        db.onnx.load(parse(text, on=True))
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "BitCast which opset 18 does not have",
        "Cast of type int4",
        "Det (2 times)",
        "Dropout with training_mode on; export the model for inference",
        "GRU with activations=('Affine', 'Tanh')",
        "LSTM with input_forget=1",
        "MaxPool with both pads and auto_pad",
        "Relu with the unknown attribute slope",
        "Resize with mode='lanczos'",
        "an input or output of type string",
        "local.Mystery",
    ]


@pytest.mark.parametrize(("opset", "words"), [(6, "convert the model"), (999, "installed onnx")])
def test_an_opset_with_other_definitions_is_refused(opset, words):
    with pytest.raises(db.NotSupportedError, match=words):
        db.onnx.load(one_node("Add", opset, W, W)[0])


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Relu(z)", "nothing defines the value 'z'"),
        ("y = Relu(z)  z = Relu(y)", "cycle"),
        ("y = Relu(x)  y = Neg(x)", "defines the value 'y' twice"),
        ("y = Add(x)", "input size 1"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = LeakyRelu<alpha = 1>(x)", "Mismatched attribute type"),
    ],
)
def test_a_graph_that_is_not_valid_is_an_error(nodes, cause):
    with pytest.raises(ValueError, match=rf"(?s)the model is not valid: .*{cause}"):
        db.onnx.load(parse(f"(float[1] x) => (float[1] y) {{ {nodes} }}"))


def test_nesting_and_size_have_limits(monkeypatch):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    main = "(float[1] x) => (float[1] y) { y = local.F0(x) }"
    with pytest.raises(ValueError, match="more than 32 deep"):
        db.onnx.load(parse(f"{main} {header} F0 (x) => (y) {{ y = local.F0(x) }}"))
    doublings = (
        f"{header} F{i} (x) => (y) {{ t = local.F{i + 1}(x)  y = local.F{i + 1}(t) }}"
        for i in range(30)
    )
    monkeypatch.setattr("dnnbind.onnx._flatten.MAX_NODES", 1000)
    with pytest.raises(ValueError, match="more than 1000 nodes"):
        db.onnx.load(parse(" ".join([main, *doublings])))
