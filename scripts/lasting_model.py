"""Writes the models of the stored cache in tests/stored, which knows them by their content.

They are the usual test models, with weights that no version of NumPy or libm can change.
"""

import hashlib
import math
from collections.abc import Callable

import numpy as np

import model_command
import random_model
from gguf_file import Tensor
from random_model import Builder


class Lasting(Builder):
    """Takes its weights from a hash of how many tensors came before."""

    count = 0

    def noise(self, *shape: int) -> Tensor:
        self.count += 1
        values = np.frombuffer(hashlib.shake_128(bytes(self.count)).digest(math.prod(shape)), "i1")
        # 74 is the deviation of a random byte. Division and square roots are exactly rounded.
        return values.astype(np.float32).reshape(shape) / np.float32(74 * math.sqrt(shape[-1]))

    def decay(self, name: str, *shape: int) -> None:
        self.add(name, np.full(shape, -1e-3, np.float32))


def lasting(recipe: Callable[[Builder], None]) -> Callable[[Builder], None]:
    return lambda builder: recipe(Lasting(builder.gguf, builder.rng, f16=False))


if __name__ == "__main__":
    kinds = random_model.KINDS.items()
    model_command.run(__doc__, {name: (arch, lasting(recipe)) for name, (arch, recipe) in kinds})
