"""Writes a GGUF with random weights and the layers of a real model, so that prefill takes its time.

The vocabulary stays small. A prompt's cost hardly depends on it.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import gguf_file
from random_model import CONTEXT, HEAD, VOCABULARY, Builder


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int


# The first has the layers of Llama 3.2 1B: 2 GB of weights, and 32 KiB of KV cache a token.
SHAPES = {"dense-1b": Shape(layers=16, width=2048), "dense-small": Shape(layers=2, width=256)}


def write(shape: Shape, path: Path) -> None:
    width, kv_width, feed_forward = shape.width, shape.width // 4, shape.width * 4
    with gguf_file.create(path, "llama") as writer:
        writer.add_context_length(CONTEXT)
        writer.add_block_count(shape.layers)
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(feed_forward)
        writer.add_head_count(width // HEAD)
        writer.add_head_count_kv(kv_width // HEAD)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_freq_base(5e5)

        model = Builder(writer, np.random.default_rng(0), f16=True)
        model.vocabulary()
        model.weight("token_embd", VOCABULARY, width)
        model.norm("output_norm", width)
        model.weight("output", VOCABULARY, width)
        for layer in (f"blk.{index}" for index in range(shape.layers)):
            model.norm(f"{layer}.attn_norm", width)
            model.weight(f"{layer}.attn_q", width, width)
            model.weight(f"{layer}.attn_k", kv_width, width)
            model.weight(f"{layer}.attn_v", kv_width, width)
            model.weight(f"{layer}.attn_output", width, width)
            model.norm(f"{layer}.ffn_norm", width)
            model.weight(f"{layer}.ffn_gate", feed_forward, width)
            model.weight(f"{layer}.ffn_up", feed_forward, width)
            model.weight(f"{layer}.ffn_down", width, feed_forward)
