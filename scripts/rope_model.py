"""Writes a GGUF with random weights and a kind of RoPE that no model of random_model.py has.

tests/agreement/rope/models.rs states each one's parameters again.
"""

import gguf
import numpy as np

import model_command
from random_model import FEED_FORWARD, HEADS, WIDTH, Builder, plain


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


def sections(model: Builder) -> None:
    """M-RoPE with pairs in all four sections."""
    model.gguf.add_rope_dimension_sections([6, 5, 5, 16])
    plain(model, layers=2)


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


KINDS: model_command.Kinds = {
    "factors": ("llama", factors),
    "linear": ("llama", linear),
    "partial": ("glm4", partial),
    "sparse": ("smollm3", sparse),
    "sections": ("qwen2vl", sections),
    "interleaved": ("qwen3vl", interleaved),
}


if __name__ == "__main__":
    model_command.run(__doc__, KINDS)
