#!/usr/bin/env python3
"""Train tiny models that have a prediction layer, and write them with what PyTorch computes for that layer.

    make_prediction.py CONVERTER_DIR OUT_DIR [NAME ...]

Random weights predict nothing, so these learn a simple language: each letter follows from the three before it, by a
table, and now and then is another. The needs are those of make.py. transformers has no prediction layers, so one is put
together here from its decoder layer, as DeepSeek-V3's report describes it.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from cases import Case
from families import CASES as FAMILY_CASES
from hybrids import FULL, M_ROPE, RECURRENT, delta_net, plain
from make import build, write_byte_vocabulary
from safetensors.torch import load_file, save_file

LETTERS, FIRST_LETTER, NOISE = 6, ord("a"), 0.1
STEPS, BATCH, LENGTH = 500, 16, 40
PROMPTS, REPLY_TOKENS, DRAFT_TOKENS = 12, 40, 3
CASES = {
    "qwen35": Case("qwen3_5_text", delta_net(
        plain(1e7, **M_ROPE | {"mrope_section": [2, 1, 1]}), num_hidden_layers=2, layer_types=[RECURRENT, FULL],
        head_dim=32, linear_key_head_dim=16, linear_value_head_dim=16), published_config={"mtp_num_hidden_layers": 1}),
    "glm4moe": Case("glm4_moe", FAMILY_CASES["glm4moe"].config, published_config={"num_nextn_predict_layers": 1}),
}
QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "shared_head.norm": "norm"}


class Predictor(torch.nn.Module):
    """Row i has token i and the model's hidden state before it, and guesses token i + 1."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        one_layer = {"num_hidden_layers": 1} | ({"layer_types": [FULL]} if "layer_types" in case.config else {"first_k_dense_replace": 0})
        self.body: Any = build(case.model_type, case.config | one_layer).model
        width, norm = self.body.config.hidden_size, type(self.body.norm)
        self.enorm, self.hnorm = (norm(width, eps=self.body.config.rms_norm_eps) for _ in range(2))
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)

    def forward(self, embeddings: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        joined = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], -1))
        return self.body(inputs_embeds=joined, use_cache=False).last_hidden_state

    def published(self, case: Case) -> dict[str, torch.Tensor]:
        with tempfile.TemporaryDirectory() as folder:
            self.body.save_pretrained(folder)
            saved = load_file(Path(folder, "model.safetensors"))
        layer = {name.split("layers.0.")[1]: tensor for name, tensor in saved.items() if "layers.0." in name}
        own = {"enorm": self.enorm, "hnorm": self.hnorm, "eh_proj": self.eh_proj, "shared_head.norm": self.body.norm}
        if case.model_type == "glm4_moe":
            named = layer | {f"{name}.weight": part.weight for name, part in own.items()}
            return {f"model.layers.{case.config['num_hidden_layers']}.{name}": tensor for name, tensor in named.items()}
        named = {f"layers.0.{name}": tensor for name, tensor in layer.items()}
        return {f"mtp.{name}": tensor for name, tensor in (named | {f"{QWEN_NAMES[name]}.weight": part.weight for name, part in own.items()}).items()}


def texts(table: torch.Tensor, count: int, length: int) -> torch.Tensor:
    letters = torch.randint(LETTERS, (count, length))
    for at in range(3, length):
        follows = table[letters[:, at - 3], letters[:, at - 2], letters[:, at - 1]]
        letters[:, at] = torch.where(torch.rand(count) < NOISE, letters[:, at], follows)
    return letters + FIRST_LETTER


def states(model: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's hidden state, and that of the token before it."""
    hidden = model.model(tokens, use_cache=False).last_hidden_state
    return hidden, torch.nn.functional.pad(hidden, (0, 0, 1, -1))


def train(model: Any, predictor: Predictor, table: torch.Tensor) -> None:
    weights = [*model.parameters(), *predictor.parameters()]
    optimizer = torch.optim.AdamW(weights)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=STEPS)
    for _ in range(STEPS):
        tokens = texts(table, BATCH, LENGTH)
        hidden, before = states(model, tokens)
        guessed = predictor(model.model.embed_tokens(tokens), before)
        loss = sum(torch.nn.functional.cross_entropy(model.lm_head(rows[:, :-1]).mT, tokens[:, 1:]) for rows in (hidden, guessed))
        optimizer.zero_grad()
        torch.as_tensor(loss).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
    for tensor in weights:
        tensor.data = tensor.data.half().float()


def accepted_drafts(model: Any, predictor: Predictor, prompt: list[int]) -> tuple[list[int], int, int]:
    """The greedy reply, its drafts, and those that are accepted, when each step drafts as many as it may."""
    tokens = list(prompt)
    for _ in range(REPLY_TOKENS):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    before, known, drafts, accepted = states(model, torch.tensor([tokens]))[1], len(prompt) + 1, 0, 0
    while known < len(tokens):
        guessed, hidden = tokens[:known], before[:, :known]
        for _ in range(min(DRAFT_TOKENS, len(tokens) - known - 1)):
            last = predictor(model.model.embed_tokens(torch.tensor([guessed])), hidden)[:, -1:]
            guessed, hidden = [*guessed, int(model.lm_head(last).argmax())], torch.cat([hidden, last], 1)
        right = next((nth for nth, token in enumerate(guessed[known:]) if token != tokens[known + nth]), len(guessed) - known)
        drafts, accepted, known = drafts + len(guessed) - known, accepted + right, known + right + 1
    return tokens[len(prompt):], drafts, accepted


def convert(folder: Path, out: Path) -> None:
    import conversion
    import gguf

    stock: Any = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])

    class Converter(stock):
        model_arch = stock.model_arch
        set_vocab = write_byte_vocabulary

    Converter(folder, gguf.LlamaFileType.MOSTLY_F16, out, eager=True, model_name=out.stem).write()


def make(name: str, case: Case, out: Path) -> None:
    torch.manual_seed(0)
    model: Any = build(case.model_type, case.config)
    predictor, table = Predictor(case), torch.randint(LETTERS, (LETTERS,) * 3)
    train(model, predictor, table)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = Path(scratch)
        model.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text()) | case.published_config
        (folder / "config.json").write_text(json.dumps(config))
        save_file(load_file(folder / "model.safetensors") | predictor.published(case), folder / "model.safetensors")
        convert(folder, out / f"{name}.gguf")

        tokens = texts(table, 1, LENGTH)
        guessed = model.lm_head(predictor(model.model.embed_tokens(tokens), states(model, tokens)[1]))[0].log_softmax(-1)
        prompts = texts(table, PROMPTS, 5).tolist()
        replies = [accepted_drafts(model, predictor, prompt) for prompt in prompts]
        expected = {
            "tokens": tokens[0].tolist(),
            "letter_logprobs": [[round(value, 3) for value in row] for row in guessed[:, FIRST_LETTER:][:, :LETTERS].tolist()],
            "draft_tokens": DRAFT_TOKENS,
            "replies": [dict(zip(("prompt", "greedy", "drafts", "accepted"), (prompt, *reply), strict=True))
                        for prompt, reply in zip(prompts, replies, strict=True)],
        }
    (out / f"{name}.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
    print(name, sum(reply[2] for reply in replies), "of", sum(reply[1] for reply in replies), "drafts are accepted", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("converter", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    args = parser.parse_args()
    sys.path[:0] = [str(args.converter), str(args.converter / "gguf-py")]
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names or CASES:
        make(name, CASES[name], args.out)


if __name__ == "__main__":
    main()
