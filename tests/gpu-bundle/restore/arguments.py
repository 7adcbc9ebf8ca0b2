"""The options that the bundle's steps pass on to their scripts."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol, TypeVar


class Named(Protocol):
    @property
    def name(self) -> str: ...


Case = TypeVar("Case", bound=Named)


def parse(description: str | None, program: str) -> argparse.Namespace:
    """`program` is the option that names what runs under kvkeep."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--kvkeep", type=Path, required=True)
    parser.add_argument(program, type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="a folder for models and caches")
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--size", choices=["full", "quick"], required=True)
    parser.add_argument("--cases", default="", help="only those with this text in their name")
    return parser.parse_args()


def chosen(known: Iterable[Case], text: str) -> list[Case]:
    """The cases with this text in their name. If there is none, the script fails."""
    cases = [case for case in known if text in case.name]
    if not cases:
        sys.exit(f"no case has '{text}' in its name")
    return cases
