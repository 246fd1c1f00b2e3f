"""Small models in ONNX's text form, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

import dnnbind as db

_IR_VERSION = 10


def parse(text, opset=18, **weights):
    """Return the model of a graph's text, which local functions may follow."""
    header = f'<ir_version: {_IR_VERSION}, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    stored = (numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    model.graph.initializer.extend(stored)
    return model


def one_node(name, opset, *arrays, given=1, outputs=1, **attributes):
    """Return a model of one node, and its feed: the first arrays. The others are weights."""
    names = ["" if array is None else f"in{i}" for i, array in enumerate(arrays)]
    named = {name: np.asarray(a) for name, a in zip(names, arrays, strict=True) if name}
    feed = {name: named.pop(name) for name in names[:given] if name}
    attributes = {key: value for key, value in attributes.items() if value is not None}
    node = helper.make_node(name, names, [f"out{i}" for i in range(outputs)], **attributes)
    inputs = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for key, x in feed.items()
    ]
    results = list(map(helper.make_empty_tensor_value_info, node.output))
    weights = [numpy_helper.from_array(w, key) for key, w in named.items()]
    graph = helper.make_graph([node], name, inputs, results, weights)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION), feed


def peer(source):
    """Return ONNX Runtime's session, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    is_proto = isinstance(source, onnx.ModelProto)
    source = source.SerializeToString() if is_proto else source
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def assert_agree(results, expected, tolerance=1e-5, note=""):
    """Compare outputs. The tolerance is relative to each one's largest value."""
    for result, wanted in zip(map(np.asarray, results), expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), note
        if wanted.dtype.kind == "f":
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(result, wanted, 0, tolerance * scale, err_msg=note)
        else:
            np.testing.assert_array_equal(result, wanted, note)


def assert_like_peer(source, *feeds, tolerance=1e-5, **options):
    """Run a model on each feed, beside ONNX Runtime. Returns the loaded model."""
    model, session = db.onnx.load(source, **options), peer(source)
    is_small = isinstance(source, onnx.ModelProto) and len(source.graph.node) == 1
    note = onnx.printer.to_text(source.graph.node[0]) if is_small else ""
    for feed in feeds:
        assert_agree(model(**feed), session.run(None, feed), tolerance, note)
    return model


def steps(model, **feed):
    """Return the operations of each step of a model."""
    rows = (line.split("  ") for line in model.explain(**feed).splitlines() if line[:1].isdigit())
    return [[cell.strip() for cell in row if cell.strip()][2] for row in rows]


def floats(rng, *shape):
    return rng.standard_normal(shape).astype("float32")
