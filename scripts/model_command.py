"""The command line of a script that writes one of several kinds of small model."""

import argparse
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

import gguf_file
from random_model import Builder

# Each kind's architecture, and the recipe for its metadata and weights.
Kinds = dict[str, tuple[str, Callable[[Builder], None]]]


def run(description: str | None, kinds: Kinds) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("out", type=Path, help="the GGUF file to write")
    args = parser.parse_args()

    architecture, recipe = kinds[args.kind]
    rng = np.random.default_rng(zlib.crc32(args.kind.encode()))
    with gguf_file.create(args.out, architecture) as writer:
        recipe(Builder(writer, rng, f16=False))
