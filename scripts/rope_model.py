"""Writes a GGUF with random weights and a kind of RoPE that no model of random_model.py has.

tests/agreement/rope/models.rs states the parameters of the first six again. The last three have
rows that cannot be moved to another position.
"""

import gguf
import numpy as np

import model_command
from random_model import CONTEXT, FEED_FORWARD, HEAD, HEADS, WIDTH, Builder, plain


def factors(model: Builder) -> None:
    """Frequency factors like those of Llama 3.1: 1 for the fast pairs, and 8 for the slow ones."""
    head = 128
    plain(model, layers=2, head=head)
    ramp = np.clip(np.arange(head // 2) - 27, 1, 8)
    model.add("rope_freqs.weight", ramp.astype(np.float32))


def linear(model: Builder) -> None:
    """Linear scaling, in heads that are three Hadamard transforms long."""
    model.gguf.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
    model.gguf.add_rope_scaling_factor(3)
    plain(model, layers=2, head=192)


def partial(model: Builder) -> None:
    """Adjacent pairs in the first half of a head, whose size rules out a Hadamard transform."""
    head = 96
    model.head_size(head)
    model.gguf.add_rope_dimension_count(head // 2)
    for layer in model.trunk(2):
        model.attention(layer, HEADS * head)
        for norm in ("post_attention_norm", "ffn_norm", "post_ffw_norm"):
            model.norm(f"{layer}.{norm}")
        model.weight(f"{layer}.ffn_up", 2 * FEED_FORWARD, WIDTH)
        model.weight(f"{layer}.ffn_down", WIDTH, FEED_FORWARD)


def sparse(model: Builder) -> None:
    """Three layers with RoPE, and one without."""
    plain(model, layers=4)


def sections(model: Builder, layers: int = 2) -> None:
    """M-RoPE with pairs in all four sections."""
    model.gguf.add_rope_dimension_sections([6, 5, 5, 16])
    plain(model, layers)


def interleaved(model: Builder) -> None:
    """Qwen3-VL's sections. The base is low, so that the last pairs turn far enough to be seen."""
    head = 128
    model.head_size(head)
    model.gguf.add_rope_freq_base(5e3)
    model.gguf.add_rope_dimension_sections([24, 20, 20, 0])
    for layer in model.trunk(2):
        model.attention(layer, HEADS * head)
        model.norm(f"{layer}.attn_q_norm", head)
        model.norm(f"{layer}.attn_k_norm", head)
        model.feed_forward(layer)


def single(model: Builder) -> None:
    """One layer, whose rows depend on their token and position alone."""
    plain(model, layers=1)


def expanded(model: Builder) -> None:
    """Latent attention with whole heads in the cache, which all end in the same turned part."""
    rank, rotated, value = 96, 32, 64
    model.gguf.add_kv_lora_rank(rank)
    model.gguf.add_key_length(HEAD)
    model.gguf.add_value_length(value)
    model.gguf.add_rope_dimension_count(rotated)
    # Every layer is dense, but the loader wants to hear of experts.
    model.gguf.add_leading_dense_block_count(2)
    model.gguf.add_q_lora_rank(0)
    model.gguf.add_expert_count(2)
    model.gguf.add_expert_used_count(1)
    model.gguf.add_expert_shared_count(1)
    model.gguf.add_expert_feed_forward_length(FEED_FORWARD)
    for layer in model.trunk(2):
        model.norm(f"{layer}.attn_norm")
        model.weight(f"{layer}.attn_q", HEADS * HEAD, WIDTH)
        model.weight(f"{layer}.attn_kv_a_mqa", rank + rotated, WIDTH)
        model.norm(f"{layer}.attn_kv_a_norm", rank)
        model.weight(f"{layer}.attn_kv_b", HEADS * (HEAD - rotated + value), rank)
        model.weight(f"{layer}.attn_output", WIDTH, HEADS * value)
        model.feed_forward(layer)


def normed(model: Builder) -> None:
    """Keys get a learned norm after RoPE."""
    for layer in model.trunk(2):
        model.attention(layer)
        model.head_norms(layer)
        model.feed_forward(layer)


def tempered(model: Builder) -> None:
    """Queries are scaled by their position."""
    model.gguf.add_attn_temperature_scale(0.1)
    model.gguf.add_rope_scaling_orig_ctx_len(128)
    plain(model, layers=2)


def absolute(model: Builder) -> None:
    """A learned embedding for each position, and no RoPE."""
    model.gguf.add_layer_norm_eps(1e-5)
    model.weight("position_embd", CONTEXT, WIDTH)
    model.add("output_norm.bias", np.zeros(WIDTH, np.float32))
    for layer in model.trunk(2):
        shapes = {
            "attn_qkv": (3 * WIDTH, WIDTH),
            "attn_output": (WIDTH, WIDTH),
            "ffn_up": (FEED_FORWARD, WIDTH),
            "ffn_down": (WIDTH, FEED_FORWARD),
            "attn_norm": (WIDTH,),
            "ffn_norm": (WIDTH,),
        }
        for name, shape in shapes.items():
            model.weight(f"{layer}.{name}", *shape)
            model.add(f"{layer}.{name}.bias", np.zeros(shape[0], np.float32))


KINDS: model_command.Kinds = {
    "factors": ("llama", factors),
    "linear": ("llama", linear),
    "partial": ("glm4", partial),
    "sparse": ("smollm3", sparse),
    "sections": ("qwen2vl", sections),
    "interleaved": ("qwen3vl", interleaved),
    "single": ("llama", single),
    "single-sections": ("qwen2vl", lambda model: sections(model, layers=1)),
    "expanded": ("deepseek2", expanded),
    "normed": ("hunyuan-dense", normed),
    "tempered": ("mistral3", tempered),
    "absolute": ("gpt2", absolute),
}


if __name__ == "__main__":
    model_command.run(__doc__, KINDS)
