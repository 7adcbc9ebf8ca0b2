"""A restore from a folder of q8_0, and what must be true of it."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import process
from conversation import Conversation
from trial import FIRST_TURN, SECOND_TURN, Trial

# The most by which quantized rows may change a log-probability, beside the control's wrong rows.
ERROR = 0.1
# The most that they may take of f16's bytes.
SHARE = 0.55


def problems(trial: Trial, kvkeep: Path, work: Path) -> Iterator[str]:
    """Repeats the two processes under kvkeep of a trial that has passed."""
    talk = Conversation(trial.case)
    with TemporaryDirectory(dir=work) as folder:
        options = ["--dir", f"{folder}/cache", "--store-type", "q8_0"]
        command = [str(kvkeep), "run", *options, "--", *trial.command]
        first = process.run("first q8_0", command, talk.first_turn())
        second = process.run("second q8_0", command, talk.second_turn())

    difference = trial.difference(second, *SECOND_TURN)
    print(f"  stored as q8_0, it differs from stock by {difference:.3g}")
    # This fails for NaN too.
    if not 0 < difference <= ERROR * trial.difference(trial.control, *SECOND_TURN):
        yield "that is not the error of q8_0"
    if trial.difference(first, *FIRST_TURN) != 0:
        yield "storing rows as q8_0 changed those that were live"
    if second.computed_tokens() != trial.second.computed_tokens():
        yield f"the second q8_0 process computed {second.computed_tokens()} tokens"
    if not 0 < sum(hit.size for hit in second.hits()) <= SHARE * trial.second.hits()[0].size:
        yield f"kvkeep did not log a restore of at most {SHARE} of the bytes"
    if second.back_ends() != trial.second.back_ends():
        yield f"q8_0 was moved by {'+'.join(sorted(second.back_ends()))}"
    yield from first.complaints() + second.complaints()
