"""Writes a small model of another architecture whose memory needs checkpoints.

Those of `random_model.py` stand for the classes of memory. These have the same classes, but differ
in what a checkpoint has to hold, or in their graphs.
"""

import numpy as np

import model_command
from random_model import FEED_FORWARD, HEAD, HEADS, VOCABULARY, WIDTH, Builder

EXPERTS = 2


def experts(model: Builder) -> None:
    """All are used, so that rounding never chooses another one."""
    model.gguf.add_expert_count(EXPERTS)
    model.gguf.add_expert_used_count(EXPERTS)
    model.gguf.add_expert_feed_forward_length(FEED_FORWARD)


def bias(model: Builder, name: str, *shape: int) -> None:
    model.add(f"{name}.bias", model.noise(*shape))


def sinks(model: Builder) -> None:
    """Attention sinks, and a window of 128 tokens in every other layer."""
    experts(model)
    model.gguf.add_sliding_window(128)
    for layer in model.trunk(4):
        model.attention(layer)
        model.weight(f"{layer}.attn_sinks", HEADS)
        bias(model, f"{layer}.attn_output", WIDTH)
        model.norm(f"{layer}.post_attention_norm")
        for name, shape in {
            "gate_inp": (EXPERTS, WIDTH),
            "gate_exps": (EXPERTS, FEED_FORWARD, WIDTH),
            "up_exps": (EXPERTS, FEED_FORWARD, WIDTH),
            "down_exps": (EXPERTS, WIDTH, FEED_FORWARD),
        }.items():
            model.weight(f"{layer}.ffn_{name}", *shape)
            bias(model, f"{layer}.ffn_{name}", *shape[:-1])


def chunked(model: Builder) -> None:
    """Three layers that attend within chunks of 8,192 tokens, then one with full attention."""
    experts(model)
    model.gguf.add_interleave_moe_layer_step(0)
    for layer in model.trunk(4):
        model.attention(layer)
        model.feed_forward(layer)


def shared(model: Builder) -> None:
    """A window of 64 tokens. The layers behind the twentieth use the rows of earlier ones."""
    layers, streams, extra, rank = 25, 4, 256, 64
    model.gguf.add_sliding_window(64)
    model.weight("altup_proj", streams - 1, WIDTH, WIDTH)
    model.weight("altup_unembd_proj", streams - 1, WIDTH, WIDTH)
    model.weight("per_layer_token_embd", VOCABULARY, extra * layers)
    model.weight("per_layer_model_proj", extra * layers, WIDTH)
    model.norm("per_layer_proj_norm", extra)
    for layer in model.trunk(layers):
        model.attention(layer)
        model.feed_forward(layer)
        # This architecture does not scale its scores, and sharp attention amplifies rounding.
        model.add(f"{layer}.attn_q_norm.weight", np.full(HEAD, HEAD**-0.5, np.float32))
        model.norm(f"{layer}.attn_k_norm", HEAD)
        for name in ["post_attention", "post_ffw", "post", "altup_router", "laurel_post"]:
            model.norm(f"{layer}.{name}_norm")
        for name, shape in {
            "inp_gate": (extra, WIDTH),
            "proj": (WIDTH, extra),
            "altup_correct_coef": (streams, streams),
            "altup_correct_scale": (WIDTH,),
            "altup_router": (streams, WIDTH),
            "altup_predict_coef": (streams * streams, streams),
            "laurel_l": (rank, WIDTH),
            "laurel_r": (WIDTH, rank),
        }.items():
            model.weight(f"{layer}.{name}", *shape)


def granite(model: Builder) -> None:
    """Mamba-2 layers around one with full attention and no positions."""
    kv_heads = [0, HEADS, 0]
    inner, state, heads, kernel = 2 * WIDTH, 16, 4, 4
    channels = inner + 2 * state
    model.gguf.add_ssm_inner_size(inner)
    model.gguf.add_ssm_state_size(state)
    model.gguf.add_ssm_time_step_rank(heads)
    model.gguf.add_ssm_group_count(1)
    model.gguf.add_ssm_conv_kernel(kernel)
    model.gguf.add_rope_scaling_finetuned(False)
    layers = model.trunk(len(kv_heads), kv_heads=kv_heads)
    for layer, has_attention in zip(layers, kv_heads, strict=True):
        if has_attention:
            model.attention(layer)
            continue
        model.norm(f"{layer}.attn_norm")
        model.weight(f"{layer}.ssm_in", inner + channels + heads, WIDTH)
        model.weight(f"{layer}.ssm_conv1d", channels, kernel)
        bias(model, f"{layer}.ssm_conv1d", channels)
        bias(model, f"{layer}.ssm_dt", heads)
        model.decay(f"{layer}.ssm_a", heads, 1)
        model.add(f"{layer}.ssm_d", model.noise(heads, 1))
        model.add(f"{layer}.ssm_norm.weight", np.ones((1, inner), np.float32))
        model.weight(f"{layer}.ssm_out", WIDTH, inner)
    for layer in layers:
        model.feed_forward(layer)


def rwkv(model: Builder) -> None:
    """Linear attention, with the last token's activations as more state."""
    rank = 16
    model.gguf.add_layer_norm_eps(1e-5)
    model.gguf.add_wkv_head_size(HEAD)
    model.gguf.add_decay_lora_rank(rank)
    model.gguf.add_iclr_lora_rank(rank)
    model.gguf.add_value_residual_mix_lora_rank(rank)
    model.gguf.add_gate_lora_rank(rank)
    layers = model.trunk(2, heads=0, kv_heads=0)
    bias(model, "output_norm", WIDTH)
    norms = [
        f"{layer}.{n}" for layer in layers for n in ["attn_norm", "attn_norm_2", "time_mix_ln"]
    ]
    for name in ["token_embd_norm", *norms]:
        model.norm(name)
        bias(model, name, WIDTH)
    for layer in layers:
        for name in "wavg":
            model.weight(f"{layer}.time_mix_{name}1", rank, WIDTH)
            model.weight(f"{layer}.time_mix_{name}2", WIDTH, rank)
        for name in ["w0", "a0", "v0", "k_k", "k_a", "r_k"]:
            model.weight(f"{layer}.time_mix_{name}", WIDTH)
        for name in ["key", "value", "receptance", "output"]:
            model.weight(f"{layer}.time_mix_{name}", WIDTH, WIDTH)
        model.weight(f"{layer}.time_mix_lerp_fused", 6, 1, 1, WIDTH)
        model.weight(f"{layer}.channel_mix_lerp_k", 1, 1, WIDTH)
        model.weight(f"{layer}.channel_mix_key", FEED_FORWARD, WIDTH)
        model.weight(f"{layer}.channel_mix_value", WIDTH, FEED_FORWARD)


KINDS: model_command.Kinds = {
    "sinks": ("gpt-oss", sinks),
    "chunked": ("llama4", chunked),
    "shared": ("gemma3n", shared),
    "granite": ("granitehybrid", granite),
    "rwkv": ("rwkv7", rwkv),
}


if __name__ == "__main__":
    model_command.run(__doc__, KINDS)
