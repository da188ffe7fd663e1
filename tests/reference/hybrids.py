"""The reference cases of Qwen3.5, Qwen3-Next, Qwen3-VL and Gemma 4. Those named `odd` have shapes that no model has."""

from typing import Any

from cases import VOCAB_SIZE, Case, Config, plain, rope, tiny, yarn

RECURRENT, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
QUARTER: Config = {"partial_rotary_factor": 0.25}
M_ROPE: Config = QUARTER | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
EXPERTS: Config = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED_EXPERT: Config = EXPERTS | {"shared_expert_intermediate_size": 32}
GEMMA_EXPERTS: Config = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}


def delta_net(rope_parameters: Config, **changes: Any) -> Config:
    return tiny(
        262144, rope_parameters, num_hidden_layers=4, layer_types=[RECURRENT] * 3 + [FULL], rms_norm_eps=1e-6,
        num_attention_heads=2, num_key_value_heads=1, head_dim=256,
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=128, linear_value_head_dim=128,
    ) | changes


def without_dense(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != "intermediate_size"}


def with_vision(**changes: Any) -> Config:
    text = tiny(262144, plain(5e6, mrope_section=[12, 10, 10], mrope_interleaved=True), **changes)
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64,
             "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    return {"text_config": text, "vision_config": tower, "tie_word_embeddings": False}


def gemma4(layers: list[str], **changes: Any) -> Config:
    angles = {FULL: {"rope_type": "proportional", "rope_theta": 1e6} | QUARTER, SLIDING: plain(1e4)}
    return tiny(
        131072, angles, num_hidden_layers=len(layers), layer_types=layers, sliding_window=512, rms_norm_eps=1e-6,
        num_attention_heads=2, num_key_value_heads=1, head_dim=256, global_head_dim=512, tie_word_embeddings=True,
        final_logit_softcapping=30.0, hidden_size_per_layer_input=0, vocab_size_per_layer_input=VOCAB_SIZE,
    ) | changes


CASES = {
    "qwen35": Case("qwen3_5_text", delta_net(plain(1e7, **M_ROPE)), split_projections=True,
                   mistakes={"wrong base": rope(plain(1e4, **M_ROPE))}),
    "qwen35moe-yarn": Case("qwen3_5_moe_text", without_dense(delta_net(yarn(1e7, 4.0, 1024, **M_ROPE), **SHARED_EXPERT)),
                           mistakes={"scaling ignored": rope(plain(1e7, **M_ROPE))}),
    "qwen3next": Case("qwen3_next", delta_net(plain(1e7, **QUARTER), **SHARED_EXPERT)),
    "qwen35-odd": Case("qwen3_5_text", delta_net(
        plain(1e7, **M_ROPE | {"mrope_section": [2, 2, 1]}), layer_types=[FULL, RECURRENT, FULL, RECURRENT],
        num_attention_heads=6, num_key_value_heads=2, head_dim=40, linear_num_key_heads=3, linear_num_value_heads=9,
        linear_key_head_dim=24, linear_value_head_dim=40, linear_conv_kernel_dim=3), greedy_tokens=6),
    "qwen3vl": Case("qwen3_vl", with_vision(), greedy_tokens=6),
    "qwen3vlmoe": Case("qwen3_vl_moe", with_vision(**EXPERTS), greedy_tokens=6),
    "gemma4-edge": Case(
        "gemma4_text",
        gemma4([SLIDING, SLIDING, FULL] * 2, hidden_size_per_layer_input=32, num_kv_shared_layers=3, use_double_wide_mlp=True),
        mistakes={"window ignored": {"sliding_window": 4096}}),
    "gemma4-moe": Case("gemma4_text", gemma4(
        [SLIDING, SLIDING, FULL], num_attention_heads=4, num_key_value_heads=2, num_global_key_value_heads=1,
        attention_k_eq_v=True, **GEMMA_EXPERTS)),
    # Every form at once, and the last layers with caches are not in the usual order.
    "gemma4-odd": Case("gemma4_text", gemma4(
        [SLIDING, FULL, SLIDING, SLIDING, SLIDING, FULL], num_attention_heads=6, num_key_value_heads=2, head_dim=40,
        num_global_key_value_heads=3, global_head_dim=72, sliding_window=45, attention_k_eq_v=True,
        hidden_size_per_layer_input=20, num_kv_shared_layers=2, **GEMMA_EXPERTS), greedy_tokens=6),
}
