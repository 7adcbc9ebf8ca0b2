"""Writes a projector (an mmproj) with random weights, for a model of random_model.py's width.

There is one for each way in which llama.cpp hands a model its embeddings.
"""

import argparse
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

import gguf_file
from random_model import WIDTH, Builder

INNER = 32
PATCH = 4


def encoder(model: Builder, modality: str, projector: str) -> None:
    """One transformer layer."""
    model.gguf.add_string("clip.projector_type", projector)
    model.gguf.add_bool(f"clip.has_{modality}_encoder", True)
    sizes = {
        "embedding_length": INNER,
        "feed_forward_length": 2 * INNER,
        "projection_dim": WIDTH,
        "block_count": 1,
        "attention.head_count": 1,
    }
    for name, size in sizes.items():
        model.gguf.add_uint32(f"clip.{modality}.{name}", size)
    model.gguf.add_float32(f"clip.{modality}.attention.layer_norm_epsilon", 1e-5)
    layer = f"{modality[0]}.blk.0"
    for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
        model.weight(f"{layer}.{name}", INNER, INNER)
        if modality == "vision" or name != "attn_k":
            bias(model, f"{layer}.{name}", INNER)
    for name in ("ln1", "ln2"):
        model.norm(f"{layer}.{name}", INNER)
        bias(model, f"{layer}.{name}", INNER)
    model.weight(f"{layer}.ffn_up", 2 * INNER, INNER)
    model.weight(f"{layer}.ffn_down", INNER, 2 * INNER)


def bias(model: Builder, name: str, *shape: int) -> None:
    model.add(f"{name}.bias", np.zeros(shape, np.float32))


def vision(model: Builder, projector: str, size: int) -> None:
    encoder(model, "vision", projector)
    model.gguf.add_uint32("clip.vision.image_size", size)
    model.gguf.add_uint32("clip.vision.patch_size", PATCH)
    model.gguf.add_array("clip.vision.image_mean", [0.5] * 3)
    model.gguf.add_array("clip.vision.image_std", [0.5] * 3)
    model.weight("v.patch_embd", INNER, 3, PATCH, PATCH)


def whole(model: Builder) -> None:
    """Gemma 3's: 144 rows for 96 by 96 pixels, which are decoded with causal attention off."""
    size = 96
    vision(model, "gemma3", size)
    model.gguf.add_uint32("clip.vision.projector.scale_factor", 2)
    model.weight("v.position_embd", (size // PATCH) ** 2, INNER)
    model.norm("mm.soft_emb_norm", INNER)
    model.weight("mm.input_projection", INNER, WIDTH)


def mrope(model: Builder) -> None:
    """Qwen2-VL's: a row for every 8 by 8 pixels, all at one position."""
    vision(model, "qwen2vl_merger", 96)
    model.add("v.patch_embd.weight.1", model.noise(INNER, 3, PATCH, PATCH))
    for name, inputs in (("mm.0", 4 * INNER), ("mm.2", WIDTH)):
        model.weight(name, WIDTH, inputs)
        bias(model, name, WIDTH)


def audio(model: Builder) -> None:
    """Qwen2-Audio's: 750 rows for every 30 seconds, at consecutive positions."""
    bins = 128
    encoder(model, "audio", "qwen2a")
    model.gguf.add_uint32("clip.audio.num_mel_bins", bins)
    model.weight("a.position_embd", 1500, INNER)
    for name, inputs in (("a.conv1d.1", bins), ("a.conv1d.2", INNER)):
        # ggml convolves with f16 kernels only.
        gguf_file.add_as_f16(model.gguf, f"{name}.weight", model.noise(INNER, inputs, 3))
        bias(model, name, INNER, 1)
    model.weight("mm.a.fc", WIDTH, INNER)
    bias(model, "mm.a.fc", WIDTH)


KINDS: dict[str, Callable[[Builder], None]] = {"whole": whole, "mrope": mrope, "audio": audio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("out", type=Path, help="the GGUF file to write")
    args = parser.parse_args()

    rng = np.random.default_rng(zlib.crc32(args.kind.encode()))
    with gguf_file.create(args.out, "clip") as writer:
        KINDS[args.kind](Builder(writer, rng, f16=False))


if __name__ == "__main__":
    main()
