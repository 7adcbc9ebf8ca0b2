"""The four processes of one case, and what must be true of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import process
from cases import ALL_LAYERS, Case
from conversation import Conversation, Part
from process import Process

FIRST_TURN = (Part.NEIGHBOUR_BEFORE, Part.PROMPT, Part.NEIGHBOUR_BETWEEN, Part.REPLY)
SECOND_TURN = (Part.QUESTION, Part.ANSWER)
NEIGHBOUR = (Part.NEIGHBOUR_BEFORE, Part.NEIGHBOUR_BETWEEN, Part.NEIGHBOUR_AFTER)
# Batches are split for checkpoints, and a window's cells come back in another order. Either changes
# the order of sums.
CHECKPOINT_NOISE = 0.04


@dataclass(frozen=True)
class Trial:
    case: Case
    prefix_tokens: int
    # The decoder with its settings.
    command: list[str]
    # Under kvkeep: one computes the prefix, and the next restores it.
    first: Process
    second: Process
    # Without kvkeep: one keeps the prefix in its sequence, and one has a slightly other prefix.
    stock: Process
    control: Process

    def problems(self, on_gpu: bool) -> Iterator[str]:
        yield from self.wrong_answers()
        yield from self.wrong_counts()
        yield from self.first.complaints() + self.second.complaints()
        if on_gpu:
            yield from self.unused_gpu()

    def wrong_answers(self) -> Iterator[str]:
        noise = CHECKPOINT_NOISE if self.case.has_checkpoints else 0
        for what, other, parts in [
            ("the first process", self.first, FIRST_TURN),
            ("the restored sequence", self.second, SECOND_TURN),
            ("the neighbour of the restored sequence", self.second, NEIGHBOUR),
        ]:
            # This fails for NaN too.
            if not (difference := self.difference(other, *parts)) <= noise:
                yield f"{what} differs from stock by {difference:.3g}"
        if not self.difference(self.control, *SECOND_TURN) > 2 * noise:
            yield "other rows give the same answer, so the comparison shows nothing"
        if self.difference(self.control, Part.NEIGHBOUR_BEFORE) != 0:
            yield "two stock processes differ on the same tokens, so equality cannot be expected"

    def wrong_counts(self) -> Iterator[str]:
        for role, run, restored in [
            ("stock", self.stock, 0),
            ("first", self.first, 0),
            ("second", self.second, self.prefix_tokens),
        ]:
            computed, expected = run.computed_tokens(), run.given_tokens() - restored
            if computed != expected:
                yield f"the {role} process computed {computed} tokens instead of {expected}"
        if [(hit.source, hit.tokens) for hit in self.second.hits()] != [
            ("disk", self.prefix_tokens)
        ]:
            yield f"kvkeep did not log one restore of {self.prefix_tokens} tokens from disk"

    def unused_gpu(self) -> Iterator[str]:
        expected_on_host = 0 if self.case.gpu_layers == ALL_LAYERS else 1
        for back_ends in (self.first.back_ends(), self.second.back_ends()):
            others = back_ends - {"cuda"}
            if "cuda" not in back_ends or "ggml" in others or len(others) != expected_on_host:
                yield f"rows were moved by {'+'.join(sorted(back_ends)) or 'nothing'}"
        for part in (Part.NEIGHBOUR_BEFORE, Part.ANSWER, Part.NEIGHBOUR_AFTER):
            if not any(result.cuda_graph_launches for result in self.second.of(part)):
                yield f"no CUDA graph was launched in the part {part.name}"

    def difference(self, other: Process, *parts: Part) -> float:
        """The largest between a log-probability of `other` and that of the stock process."""
        differences = other.log_probabilities(*parts) - self.stock.log_probabilities(*parts)
        return float(np.abs(differences).max())


def run(case: Case, kvkeep: Path, decoder: Path, model: Path, work: Path) -> Trial:
    talk = Conversation(case)
    settings = case.settings() | {"model": model}
    stock = [str(decoder), *(f"{name}={value}" for name, value in settings.items())]
    reload = talk.reload() if case.pools else []
    with TemporaryDirectory(dir=work) as folder:
        cached = [str(kvkeep), "run", "--dir", f"{folder}/cache", "--", *stock]
        return Trial(
            case,
            talk.prefix_tokens,
            stock,
            first=process.run("first", cached, talk.first_turn()),
            second=process.run("second", cached, talk.second_turn()),
            stock=process.run("stock", stock, [*talk.both_turns(), *reload]),
            control=process.run("control", stock, talk.both_turns_with_other_rows()),
        )
