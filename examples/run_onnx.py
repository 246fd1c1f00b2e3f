"""Rank sentences by their likeness to a question, with an ONNX model and no framework.

Needs the extra "examples". The model is a text encoder with "onnx/model.onnx" and "tokenizer.json":
a name on the Hugging Face hub, which keeps a copy on disk, or a local folder.
"""

import argparse
import sys

import numpy as np
from resnet import locate
from tokenizers import Tokenizer

import dnnbind as db

MODEL = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How do I make my neural network run faster?"
SENTENCES = (
    "The cat sleeps on the windowsill.",
    "Half precision speeds up deep learning on a GPU.",
    "Knead the dough, and let it rise for an hour.",
    "The fastest runner won the race.",
)


def embed(model: db.onnx.Model, tokenizer: Tokenizer, texts: list[str]) -> db.Tensor:
    """Return a unit vector for each text: the mean of its tokens' vectors."""
    encoded = tokenizer.encode_batch(texts)
    feed = {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
    }
    tokens, *_ = model(**{each.name: feed[each.name] for each in model.inputs})
    sums = db.sum(db.where(feed["attention_mask"][..., None], tokens, 0), 1)
    return sums * db.rsqrt(db.sum(sums * sums, 1, keepdims=True))


def main() -> None:
    """Print the sentences, the likeliest answer first."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", help="such as cpu; by default the GPU, if there is one")
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), help="instead of float32")
    arguments = parser.parse_args()
    try:
        path = locate(arguments.model, "onnx/model.onnx")
        model = db.onnx.load(path, device=arguments.device, dtype=arguments.dtype)
        tokenizer = Tokenizer.from_file(str(locate(arguments.model, "tokenizer.json")))
        tokenizer.enable_padding()
        vectors = embed(model, tokenizer, [arguments.question, *arguments.sentences])
    except (OSError, ValueError, db.DnnbindError) as error:
        sys.exit(f"run_onnx.py: {error}")
    scores = (vectors[1:] @ vectors[0]).tolist()
    for score, sentence in sorted(zip(scores, arguments.sentences, strict=True), reverse=True):
        print(f"{score:6.2f}  {sentence}")


if __name__ == "__main__":
    main()
