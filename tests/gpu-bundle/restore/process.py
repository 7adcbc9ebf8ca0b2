"""Runs the decoder once, and reads what it and kvkeep reported."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from conversation import Batch, Part, Step


@dataclass(frozen=True)
class Result:
    """What came of one step."""

    step: Step
    computed_tokens: int
    cuda_graph_launches: int
    milliseconds: float
    logits: npt.NDArray[np.float64]


@dataclass(frozen=True)
class Hit:
    """A restore, as kvkeep logs it."""

    tokens: int
    source: str
    milliseconds: float
    size: int
    # The milliseconds of those in which llama.cpp reserved cells.
    bookkeeping: float


@dataclass(frozen=True)
class Process:
    results: list[Result]
    log: str

    def of(self, *parts: Part) -> list[Result]:
        return [result for result in self.results if result.step.part in parts]

    def computed_tokens(self) -> int:
        """Those that kvkeep has computed to test the context do not count."""
        tested = sum(map(int, re.findall(r"tested with (\d+) tokens", self.log)))
        return sum(result.computed_tokens for result in self.results) - tested

    def given_tokens(self) -> int:
        steps = (result.step for result in self.results)
        return sum(len(step.tokens) for step in steps if isinstance(step, Batch))

    def milliseconds(self, *parts: Part) -> float:
        return sum(result.milliseconds for result in self.of(*parts))

    def log_probabilities(self, *parts: Part) -> npt.NDArray[np.float64]:
        """A row for each output of those parts."""
        logits = np.stack([result.logits for result in self.of(*parts) if result.logits.size])
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def back_ends(self) -> set[str]:
        """Those that kvkeep says it moves rows with."""
        found = re.search(r"^kvkeep: caching in .* moved by ([\w+]+)[;)]", self.log, re.MULTILINE)
        return set(found[1].split("+")) if found else set()

    def hits(self) -> list[Hit]:
        return hits_in(self.log)

    def complaints(self) -> list[str]:
        return re.findall(r"^kvkeep: (?:warning|passing through).*", self.log, re.MULTILINE)


def hits_in(log: str) -> list[Hit]:
    line = (
        r"^kvkeep: restored (\d+) of \d+ tokens from (\S+) in ([\d.]+) ms "
        r"\((\d+) bytes.*\), ([\d.]+) ms of that to reserve cells"
    )
    return [
        Hit(int(tokens), source, float(time), int(size), float(bookkeeping))
        for tokens, source, time, size, bookkeeping in re.findall(line, log, re.MULTILINE)
    ]


def run(role: str, command: list[str], steps: Sequence[Step]) -> Process:
    """Prints the process's log under its role. Raises `CalledProcessError` if it fails."""
    lines = (step.line() for step in steps)
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    for line in done.stderr.splitlines():
        print(f"    {role}: {line}")
    done.check_returncode()

    results = []
    for step, line in zip(steps, done.stdout.splitlines(), strict=True):
        tokens, launches, time, *logits = line.split()
        values = np.array(logits, np.float64)
        results.append(Result(step, int(tokens), int(launches), float(time), values))
    return Process(results, done.stderr)
