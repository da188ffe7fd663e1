#!/usr/bin/env python3
"""ONNX Runtime as a peer for `race --only embed`, with all-MiniLM-L6-v2 from the hub in place of the race's file.

Needs onnxruntime, tokenizers, huggingface_hub and numpy. As sentence-transformers does, it sorts texts by length and pads each batch.
"""

import argparse
import base64
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--onnx-file", default="onnx/model.onnx", help="onnx/model_quantized.onnx has 8-bit weights")
parser.add_argument("--threads", type=int, required=True)
parser.add_argument("--port", type=int, required=True)
args, _ = parser.parse_known_args()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = args.threads
session = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, args.onnx_file), options)
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.no_padding()
tokenizer.no_truncation()


def embed(texts: list[str]) -> dict[str, object]:
    ids = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
    vectors: dict[int, np.ndarray] = {}
    for first in range(0, len(order), BATCH):
        batch = order[first : first + BATCH]
        padded = np.array([ids[index] + [0] * (len(ids[batch[-1]]) - len(ids[index])) for index in batch])
        mask = (padded > 0).astype(np.int64)
        states = session.run(None, {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask})[0]
        sums = (states * mask[..., None].astype(np.float32)).sum(1)
        vectors |= dict(zip(batch, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True))
    data = [{"embedding": base64.b64encode(vectors[index].tobytes()).decode()} for index in range(len(ids))]
    return {"data": data, "usage": {"prompt_tokens": sum(map(len, ids))}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()

    def do_POST(self) -> None:
        reply = embed(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"])
        self.do_GET()
        self.wfile.write(json.dumps(reply).encode())


HTTPServer(("127.0.0.1", args.port), Handler).serve_forever()
