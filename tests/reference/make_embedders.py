#!/usr/bin/env python3
"""Make tiny embedders and rerankers with random weights, and what sentence-transformers or transformers computes for them.

    make_embedders.py CONVERTER_DIR OUT_DIR

Each is a checkpoint, NAME/, and the GGUF that llama.cpp's converter makes of it. `real.json` has the results of real models.
"""

import io
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

QUERY = "when is high water"
TEXTS = [
    "High water is at noon.",
    "a",
    "Über Ａ café, 潮 and snake_case_names!\n\tNext  line",
    "The pilot waits for the tide, and the ferry waits for the pilot. " * 9 + "Then it sails.",
]
REAL_EMBEDDERS = ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 1024}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 32}
QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search query, '
    "retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def framed(tokenizer: Tokenizer, single: str, pair: str | None, specials: list[str], **roles: str) -> Any:
    tokenizer.add_special_tokens(specials)
    ids = [(token, tokenizer.token_to_id(token)) for token in specials]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def wordpiece(_folder: Path) -> Any:
    specials, letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"], "abcdefghijklmnopqrstuvwxyz"
    pieces = [*specials, *letters, *(f"##{letter}" for letter in letters), *".,!_", "the", "wait", "pilot", "##ter"]
    tokenizer = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    roles = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    return framed(tokenizer, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", specials, **roles)


def unigram(folder: Path) -> Any:
    """As XLM-RoBERTa has it, with a small table of replacements."""
    with tempfile.NamedTemporaryFile("w") as rules:
        rules.write("FF21\t41\n9\t20\nA\t20\n")
        rules.flush()
        written, texts = io.BytesIO(), iter([QUERY, *(text.replace("潮", "") for text in TEXTS)])
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts, model_writer=written, vocab_size=50, character_coverage=1, normalization_rule_tsv=rules.name, minloglevel=2
        )
    (folder / "sentencepiece.bpe.model").write_bytes(written.getvalue())
    trained, specials = sentencepiece_model_pb2.ModelProto.FromString(written.getvalue()), ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [(token, 0.0) for token in specials] + [(piece.piece, piece.score) for piece in trained.pieces[3:]]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.normalizer = normalizers.Precompiled(trained.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    roles = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return framed(tokenizer, "<s> $A </s>", "<s> $A </s> </s> $B </s>", specials, **roles)


def byte_level(single: str, **roles: str) -> Callable[[Path], Any]:
    def make(_folder: Path) -> Any:
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ye", "yes", "no"]
        tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("y", "e"), ("ye", "s"), ("n", "o")]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        return framed(tokenizer, single, None, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pad_token="<|endoftext|>", **roles)

    return make


GEMMA = DECODER | {"num_hidden_layers": 6, "hidden_size": 32, "sliding_window": 16, "query_pre_attn_scalar": 32, "use_bidirectional_attention": True}
ROBERTA = SIZES | {"type_vocab_size": 1, "pad_token_id": 1}
# The class, its settings, its tokenizer, its pooling or none for a reranker, and the widths of its dense layers.
CASES: dict[str, tuple[str, dict[str, Any], Callable[[Path], Any], str | None, list[int]]] = {
    "bert": ("BertModel", SIZES, wordpiece, "cls_token", []),
    "xlm-roberta-reranker": ("XLMRobertaForSequenceClassification", ROBERTA | {"num_labels": 1}, unigram, None, []),
    "nomic-bert": ("NomicBertModel", SIZES | {"max_position_embeddings": 2048}, wordpiece, "mean_tokens", []),
    "gemma": ("Gemma3TextModel", GEMMA, byte_level("<|im_start|> $A <|im_end|>", bos_token="<|im_start|>", eos_token="<|im_end|>"), "mean_tokens", [96, 32]),
    "qwen3": ("Qwen3Model", DECODER | {"tie_word_embeddings": True}, byte_level("$A <|endoftext|>", eos_token="<|im_end|>"), "lasttoken", []),
    "qwen3-reranker": ("Qwen3ForCausalLM", DECODER, byte_level("$A", eos_token="<|im_end|>"), None, []),
}
# The names that the published checkpoints use, and that llama.cpp's converter reads.
PUBLISHED: dict[str, dict[str, Any]] = {
    "gemma": {"sliding_window": 16},
    "nomic-bert": {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0}
    | dict.fromkeys(["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "rotary_emb_interleaved"], False)
    | {"rotary_emb_scale_base": None},
}


def random_weights(name: str, shape: torch.Size, is_gemma: bool) -> torch.Tensor:
    noise = torch.randn(shape)
    if len(shape) == 1:
        return noise * 0.2 + float("norm" in name.lower() and name.endswith("weight") and not is_gemma)
    return noise * (0.5 if "embed" in name else 1.5 / shape[-1] ** 0.5)


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def write_modules(folder: Path, width: int, pooling: str, dense: list[int]) -> None:
    modules = ["Transformer", "Pooling", *["Dense"] * len(dense), "Normalize"]
    listed = [{"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"} for n, kind in enumerate(modules)]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True})
    for n, (cols, rows) in enumerate(zip([width, *dense], dense, strict=False), 2):
        settings = {"in_features": cols, "out_features": rows, "bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        write_json(folder / f"{n}_Dense/config.json", settings)
        save_file({"linear.weight": (torch.randn(rows, cols) / cols**0.5).half()}, folder / f"{n}_Dense/model.safetensors")


def write_checkpoint(folder: Path) -> None:
    class_name, settings, make_tokenizer, pooling, dense = CASES[folder.name]
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer, model_class = make_tokenizer(folder), getattr(transformers, class_name)
    model = model_class(model_class.config_class(vocab_size=len(tokenizer), **{"bos_token_id": None, "eos_token_id": None} | settings))
    for name, tensor in model.named_parameters():
        tensor.copy_(random_weights(name, tensor.shape, folder.name == "gemma"))
    model.half().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | PUBLISHED.get(folder.name, {}))
    if pooling:
        write_modules(folder, model.config.hidden_size, pooling, dense)


def embeddings(model: str) -> dict[str, Any]:
    embedder = SentenceTransformer(model, model_kwargs={"dtype": torch.float32}).float()
    embedder.max_seq_length = 1024
    vectors = [embedder.encode(text, normalize_embeddings=True).tolist() for text in TEXTS]
    return {"tokens": [embedder.tokenizer(text).input_ids for text in TEXTS], "embeddings": [[round(x, 5) for x in vector] for vector in vectors]}


def scores(model: str) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if "qwen3" in model:
        inputs = [tokenizer(QUESTION.format(QUERY, text), return_tensors="pt") for text in TEXTS]
        decoder, (yes, no) = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), tokenizer.convert_tokens_to_ids(["yes", "no"])
        found = [logits[yes] - logits[no] for logits in (decoder(**one).logits[0, -1] for one in inputs)]
    else:
        inputs = [tokenizer(QUERY, text, return_tensors="pt") for text in TEXTS]
        found = [transformers.AutoModelForSequenceClassification.from_pretrained(model, dtype=torch.float32)(**one).logits for one in inputs]
    return {"tokens": [one.input_ids[0].tolist() for one in inputs], "scores": [round(float(score), 4) for score in found]}


def write_gguf(folder: Path) -> None:
    import conversion
    import gguf

    converter = conversion.get_model_class(CASES[folder.name][0])
    converter.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows real tokenizers by their hashes
    converter(folder, gguf.LlamaFileType.MOSTLY_F16, folder.with_suffix(".gguf"), sentence_transformers_dense_modules=True).write()
    for spare in ["sentencepiece.bpe.model", "generation_config.json"]:
        (folder / spare).unlink(missing_ok=True)


def main() -> None:
    converter, out = map(Path, sys.argv[1:])
    sys.path[:0] = [str(converter), str(converter / "gguf-py")]
    torch.set_grad_enabled(False)
    inputs = {"query": QUERY, "texts": TEXTS}
    for name, case in CASES.items():
        torch.manual_seed(1)
        write_checkpoint(out / name)
        write_json(out / f"{name}.json", inputs | (embeddings if case[3] else scores)(str(out / name)))
        write_gguf(out / name)
    real = {model: inputs | embeddings(model) for model in REAL_EMBEDDERS}
    write_json(out / "real.json", real | {REAL_RERANKER: inputs | scores(REAL_RERANKER)})


if __name__ == "__main__":
    main()
