"""The models of the bundle's steps, which are generated where they run."""

import subprocess
import sys
from pathlib import Path

import conversation_model
import dense_model
import random_model


def model_file(name: str, work: Path) -> Path:
    """Generates a model, unless an earlier case has."""
    path = work / f"{name}.gguf"
    if path.exists():
        return path
    if name in dense_model.SHAPES:
        dense_model.write(dense_model.SHAPES[name], path)
    elif name == "conversation":
        subprocess.run([sys.executable, conversation_model.__file__, path], check=True)
    else:
        subprocess.run([sys.executable, random_model.__file__, name, path], check=True)
    return path
