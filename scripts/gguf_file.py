"""Writes a GGUF file so that it appears complete or not at all."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt

Tensor = npt.NDArray[np.float32]


@contextmanager
def create(path: Path, architecture: str) -> Iterator[gguf.GGUFWriter]:
    """Yields a writer to fill, and publishes its file at `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with closing(gguf.GGUFWriter(partial, architecture)) as writer:
            yield writer
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def add_as_f16(writer: gguf.GGUFWriter, name: str, tensor: Tensor) -> None:
    """Adds a tensor of an f16 model. Vectors stay f32, which ggml's norms require."""
    writer.add_tensor(name, tensor if tensor.ndim == 1 else tensor.astype(np.float16))
