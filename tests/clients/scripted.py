"""A model that says what its template picks, so that an agent can be led through a task."""

from pathlib import Path

import gguf
import numpy as np

BYTE_MODEL = Path(__file__).parent.parent / "reference/cases/llama2.gguf"
END_OF_TURN, FIRST, WIDTH = 259, 260, 64


def write_model(path: Path, template: str, replies: dict[str, list[str]]) -> Path:
    """After a prompt that ends with the control token `<|CUE|>`, it says the pieces of `replies[CUE]`, a token each.

    Its layers add nothing, so a token's embedding is a one-hot state, and the output maps that to the next token.
    """
    source = gguf.GGUFReader(BYTE_MODEL)
    tokens, types = (source.fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type"))
    embeddings, output = np.zeros((2, len(tokens), WIDTH), np.float32)
    token = FIRST
    for cue, pieces in replies.items():
        spellings = [f"<|{cue}|>", *("".join(tokens[byte] for byte in piece.encode()) for piece in pieces)]
        for step, spelling in enumerate(spellings):
            tokens[token], types[token] = spelling, gguf.TokenType.NORMAL if step else gguf.TokenType.CONTROL
            embeddings[token, token - FIRST] = 1
            output[token + 1 if step < len(pieces) else END_OF_TURN, token - FIRST] = 5
            token += 1

    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": list(map(int, types))}
    changes |= {"tokenizer.chat_template": template, "llama.context_length": 1 << 17}
    writer = gguf.GGUFWriter(path, "llama")
    for name, field in source.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, changes.get(name, field.contents()), *field.types)
    for tensor in source.tensors:
        plain = np.full(tensor.data.shape, "norm" in tensor.name, np.float32)
        writer.add_tensor(tensor.name, {"token_embd.weight": embeddings, "output.weight": output}.get(tensor.name, plain))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
