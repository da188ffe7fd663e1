"""The reference cases of Gemma 1 and 2, Phi, GLM, MiniMax, SmolLM3, Granite, Nemotron, LFM2 and Qwen2.5-VL."""

from typing import Any

from cases import Case, Config, latent, plain, rope, tiny

RECURRENT, FULL = "linear_attention", "full_attention"
TOP_THREE: Config = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
GLM: Config = TOP_THREE | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1,
                           "routed_scaling_factor": 1.8, "num_nextn_predict_layers": 0}
GRANITE: Config = {"embedding_multiplier": 2.5, "residual_multiplier": 0.7, "attention_multiplier": 0.15, "logits_scaling": 0.8}
LOCAL_EXPERTS: Config = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32}
LONG_ROPE: Config = {
    "rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 1024, "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 12 for pair in range(12)], "long_factor": [32 ** (pair / 12) for pair in range(12)],
}


def case(model_type: str, config: Config, *unknown: str, **more: Any) -> Case:
    """Its configuration has no fields that are `unknown` to the family."""
    return Case(model_type, {name: value for name, value in config.items() if name not in unknown}, greedy_tokens=6, **more)


def narrow(context: int, theta: float, **changes: Any) -> Config:
    """For families whose heads are their share of the width."""
    return tiny(context, plain(theta), num_attention_heads=2, num_key_value_heads=1) | changes


def phi(original: int) -> Config:
    angles = LONG_ROPE | {"original_max_position_embeddings": original}
    return narrow(32768, 1e4, original_max_position_embeddings=original, sliding_window=700, rope_parameters=angles)


def lfm2(**changes: Any) -> Config:
    layers = ["conv", FULL, "conv"]
    return narrow(128000, 1e6, num_hidden_layers=3, layer_types=layers, norm_eps=1e-5, tie_word_embeddings=True, **changes)


def nemotron(layers: list[str], published: Config, **changes: Any) -> Case:
    config = tiny(262144, {}, layers_block_type=layers, mamba_num_heads=6, mamba_head_dim=40, head_dim=40, n_groups=3, ssm_state_size=24,
                  chunk_size=32, use_mamba_kernels=False, **changes)
    return case("nemotron_h", config, "rope_parameters", "num_hidden_layers", "rms_norm_eps", published_config=published | {"d_head": 40})


NEMOTRON_EXPERTS: Config = TOP_THREE | {"n_routed_experts": 8, "moe_shared_expert_intermediate_size": 64, "routed_scaling_factor": 2.5}
GRANITE_HYBRID = narrow(
    131072, 1e4, num_hidden_layers=3, layer_types=[RECURRENT, FULL, RECURRENT], position_embedding_type="nope", mamba_n_heads=2,
    mamba_d_head=64, mamba_d_state=128, mamba_chunk_size=32, shared_intermediate_size=64, **LOCAL_EXPERTS, **GRANITE)
TOWER: Config = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
QWEN_VL_TEXT = narrow(128000, 1e6, rope_parameters=plain(1e6, mrope_section=[4, 6, 6]))

CASES = {
    "gemma": case("gemma", tiny(8192, plain(1e4), tie_word_embeddings=True)),
    "gemma2": case("gemma2", tiny(8192, plain(1e4), sliding_window=512, query_pre_attn_scalar=64, attn_logit_softcapping=3.0,
                                  tie_word_embeddings=True),
                   mistakes={"attention cap ignored": {"attn_logit_softcapping": None}}),
    "phi-long": case("phi3", phi(1024), "head_dim",
                     mistakes={"short factors": rope(LONG_ROPE | {"long_factor": LONG_ROPE["short_factor"]}),
                               "magnitude ignored": rope(LONG_ROPE | {"attention_factor": 1.0})}),
    "phi-short": case("phi3", phi(4096), "head_dim"),
    "glm4moe": case("glm4_moe", tiny(131072, plain(1e6, partial_rotary_factor=0.5), attention_bias=True, use_qk_norm=True, **GLM)),
    "glm4-flash": case("glm4_moe_lite", latent(202752, plain(1e6), num_attention_heads=2, num_key_value_heads=2,
                                               qk_nope_head_dim=32, v_head_dim=96, **GLM)),
    "minimax-m2": case("minimax_m2", tiny(196608, plain(5e6, partial_rotary_factor=0.5), **LOCAL_EXPERTS),
                       published_config={"rotary_dim": 32, "scoring_func": "sigmoid"}),
    "smollm3": case("smollm3", narrow(65536, 5e6, num_hidden_layers=4), "head_dim",
                    mistakes={"every layer turns": {"no_rope_layers": [1] * 4}}),
    "granite": case("granite", narrow(131072, 1e7, attention_bias=True, mlp_bias=True, **GRANITE), "head_dim"),
    "granite-moe": case("granitemoe", narrow(131072, 1e7, **LOCAL_EXPERTS, **GRANITE), "head_dim"),
    "granite-hybrid": case("granitemoehybrid", GRANITE_HYBRID, "head_dim",
                           published_config={"layer_types": ["mamba", "attention", "mamba"]},
                           mistakes={"positions applied": {"position_embedding_type": "rope"}}),
    "nemotron-h": nemotron([RECURRENT, "mlp", FULL, "mlp", RECURRENT], {"hybrid_override_pattern": "M-*-M", "num_hidden_layers": 5}),
    "nemotron-h-moe": nemotron([RECURRENT, "moe", FULL, "moe"], {}, **NEMOTRON_EXPERTS),
    "nemotron-h-latent": nemotron([RECURRENT, FULL, "moe", "moe"], {}, moe_latent_size=48, **NEMOTRON_EXPERTS),
    "lfm2": case("lfm2", lfm2(block_auto_adjust_ff_dim=False), "head_dim", "rms_norm_eps", published_config={"block_ff_dim": 128}),
    "lfm2moe": case("lfm2_moe", lfm2(num_dense_layers=1, num_experts=8, **TOP_THREE), "head_dim", "rms_norm_eps"),
    "qwen2vl": case("qwen2_5_vl", {"text_config": QWEN_VL_TEXT | {"head_dim": 32}, "vision_config": TOWER, "tie_word_embeddings": False}),
}
