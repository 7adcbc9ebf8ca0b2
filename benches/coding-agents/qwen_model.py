"""Writes a tiny hybrid GGUF with random weights, and Qwen3.5's tokenizer and chat template.

Its prompts have that model's tokens. As in Qwen3.5-9B, a checkpoint is as large as the rows of
about 1,600 tokens, so kvkeep places them alike.
"""

import argparse
from pathlib import Path

import gguf
import numpy as np

import gguf_file
import random_model
from gguf_file import Tensor

STATE = 224
# Codex sends two system messages, and the template refuses the second.
REFUSAL = "raise_exception('System message must be at the beginning.')"
SYSTEM_TURN = r"'<|im_start|>system\n' + content + '<|im_end|>\n'"


class Qwen(random_model.Builder):
    """Takes the tokenizer and the template from llama.cpp's source tree."""

    def __init__(self, writer: gguf.GGUFWriter, source: Path) -> None:
        super().__init__(writer, np.random.default_rng(0), f16=False)
        self.fields = gguf.GGUFReader(source / "models/ggml-vocab-qwen35.gguf").fields
        self.template = (source / "models/templates/Qwen3.5-4B.jinja").read_text()

    def vocabulary(self) -> None:
        for name, field in self.fields.items():
            if name.startswith("tokenizer.ggml."):
                self.gguf.add_key_value(name, field.contents(), *field.types)
        self.gguf.add_chat_template(self.template.replace(REFUSAL, SYSTEM_TURN))

    def add(self, name: str, tensor: Tensor) -> None:
        if name in ("token_embd.weight", "output.weight"):
            tokens = len(self.fields[gguf.Keys.Tokenizer.LIST].data)
            tensor = self.noise(tokens, random_model.WIDTH)
        super().add(name, tensor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("out", type=Path, help="the GGUF file to write")
    args = parser.parse_args()
    with gguf_file.create(args.out, "qwen35") as writer:
        random_model.hybrid(Qwen(writer, args.source), STATE)


if __name__ == "__main__":
    main()
