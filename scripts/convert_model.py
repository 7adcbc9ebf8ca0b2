"""Converts a Hugging Face checkpoint of the SmolLM family (Llama architecture) to an f16 GGUF."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import numpy as np
import safetensors

import gguf_file
from gguf_file import Tensor

FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


class UnsupportedError(Exception):
    """The checkpoint needs something that this converter would get wrong."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's files, in a local folder."""

    folder: Path

    @classmethod
    def find(cls, source: str) -> "Checkpoint":
        """Takes `source` as a folder if there is one, and else downloads that repository."""
        if Path(source).is_dir():
            return cls(Path(source))
        paths = [Path(huggingface_hub.hf_hub_download(source, name)) for name in FILES]
        return cls(paths[0].parent)

    def read_json(self, name: str) -> dict[str, Any]:
        return dict(json.loads((self.folder / name).read_bytes()))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields every tensor as f32, sorted by name so that the output is reproducible."""
        stored = dict(safetensors.deserialize((self.folder / "model.safetensors").read_bytes()))
        for name in sorted(stored):
            entry = stored.pop(name)
            yield name, widen(entry["data"], entry["dtype"]).reshape(entry["shape"])


def widen(data: bytes, dtype: str) -> Tensor:
    """Reads floats of any width. NumPy has no bfloat16, which is the upper half of an f32."""
    match dtype:
        case "BF16":
            bits = np.frombuffer(data, "<u2").astype(np.uint32)
            bits <<= 16
            return bits.view(np.float32)
        case "F16":
            return np.frombuffer(data, "<f2").astype(np.float32)
        case "F32":
            return np.frombuffer(data, "<f4").astype(np.float32)
    raise UnsupportedError(f"it has tensors of type {dtype}")


def head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def add_hyperparameters(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    if config.get("model_type") != "llama":
        raise UnsupportedError(f"its architecture is {config.get('model_type')}, not llama")
    if config.get("rope_scaling"):
        raise UnsupportedError("it scales RoPE")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    tokenizer = checkpoint.read_json("tokenizer.json")
    # llama.cpp knows each way of splitting text by a name. SmolLM's splits off digits first.
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step["type"] for step in steps] != ["Digits", "ByteLevel"]:
        raise UnsupportedError("its tokenizer is not SmolLM's")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")

    added = tokenizer["added_tokens"]
    texts = {token: text for text, token in tokenizer["model"]["vocab"].items()}
    texts |= {token["id"]: token["content"] for token in added}
    types = [gguf.TokenType.NORMAL] * len(texts)
    for token in added:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        types[token["id"]] = kind
    writer.add_token_list([texts[token] for token in range(len(texts))])
    writer.add_token_types(types)
    writer.add_add_bos_token(False)
    # Merges, the special tokens' ids and the chat template.
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer, quiet=True)


def add_weights(writer: gguf.GGUFWriter, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in checkpoint.tensors():
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        if gguf_name is None:
            raise UnsupportedError(f"it has an unknown tensor, {name}")
        is_rotated = gguf_name.endswith((".attn_q.weight", ".attn_k.weight"))
        rows = pair_up_rows(tensor, head_size(config)) if is_rotated else tensor
        gguf_file.add_as_f16(writer, gguf_name, rows)


def pair_up_rows(projection: Tensor, head: int) -> Tensor:
    """Reorders a projection for llama.cpp's RoPE.

    Transformers rotates row i of a head with row i + head / 2; llama.cpp rotates neighbours.
    """
    within_head = np.arange(head).reshape(2, -1).T.ravel()
    head_starts = np.arange(0, len(projection), head)
    return projection[np.add.outer(head_starts, within_head).ravel()]


def convert(source: str, out: Path) -> None:
    checkpoint = Checkpoint.find(source)
    config = checkpoint.read_json("config.json")
    with gguf_file.create(out, "llama") as writer:
        writer.add_name(Path(source).name)
        add_hyperparameters(writer, config)
        add_tokenizer(writer, checkpoint)
        add_weights(writer, checkpoint, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a repository on huggingface.co, or a folder")
    parser.add_argument("out", type=Path, help="the GGUF file to write")
    args = parser.parse_args()
    try:
        convert(args.source, args.out)
    except UnsupportedError as reason:
        sys.exit(f"cannot convert {args.source}: {reason}; use llama.cpp's convert_hf_to_gguf.py")
    except OSError as error:
        sys.exit(f"cannot convert {args.source}: {error}")


if __name__ == "__main__":
    main()
