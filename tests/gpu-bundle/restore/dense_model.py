"""Writes a GGUF with random weights and the layers of a real model, so that prefill takes its time.

The vocabulary stays small. A prompt's cost hardly depends on it.
"""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt

import gguf_file
from random_model import CONTEXT, FIRST_WORD, HEAD, VOCABULARY, Builder


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    kv_width: int
    feed_forward: int
    head: int = HEAD
    is_q4_0: bool = False


SHAPES = {
    # Qwen2.5-7B's layers: 3.7 GB of weights, and 56 KiB of KV cache a token in f16.
    "dense-7b": Shape(28, 3584, 512, 18944, head=128, is_q4_0=True),
    # Llama 3.2 1B's: 2 GB, and 32 KiB.
    "dense-1b": Shape(16, 2048, 512, 8192),
    "dense-small": Shape(2, 256, 64, 1024),
}


def q4_0_noise(rng: np.random.Generator, rows: int, columns: int) -> npt.NDArray[np.uint8]:
    """Groups of a scale and 32 codes, whose values are about as large as `Builder.noise`'s."""
    groups = rng.integers(0, 256, (rows, columns // 32, 18), np.uint8)
    scales = rng.choice([-1, 1], groups.shape[:2]) * columns**-0.5 / 4.6
    groups[..., :2] = scales.astype(np.float16)[..., None].view(np.uint8)
    return groups.reshape(rows, -1)


def write(shape: Shape, path: Path) -> None:
    width, kv_width, feed_forward = shape.width, shape.kv_width, shape.feed_forward
    with gguf_file.create(path, "llama") as writer:
        writer.add_context_length(CONTEXT)
        writer.add_block_count(shape.layers)
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(feed_forward)
        writer.add_head_count(width // shape.head)
        writer.add_head_count_kv(kv_width // shape.head)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_freq_base(5e5)

        model = Builder(writer, np.random.default_rng(0), f16=True)

        def weight(name: str, rows: int, columns: int) -> None:
            if shape.is_q4_0:
                groups = q4_0_noise(model.rng, rows, columns)
                writer.add_tensor(
                    f"{name}.weight", groups, raw_dtype=gguf.GGMLQuantizationType.Q4_0
                )
            else:
                model.weight(name, rows, columns)

        model.vocabulary()
        model.weight("token_embd", VOCABULARY, width)
        model.norm("output_norm", width)
        # Greedy replies are all words: the server holds back bytes that are not valid UTF-8.
        output = model.noise(VOCABULARY, width)
        output[:FIRST_WORD] = 0
        model.add("output.weight", output)
        for layer in (f"blk.{index}" for index in range(shape.layers)):
            model.norm(f"{layer}.attn_norm", width)
            weight(f"{layer}.attn_q", width, width)
            weight(f"{layer}.attn_k", kv_width, width)
            weight(f"{layer}.attn_v", kv_width, width)
            weight(f"{layer}.attn_output", width, width)
            model.norm(f"{layer}.ffn_norm", width)
            weight(f"{layer}.ffn_gate", feed_forward, width)
            weight(f"{layer}.ffn_up", feed_forward, width)
            weight(f"{layer}.ffn_down", width, feed_forward)
