"""A sequence above freed cells, which kvkeep moves down while it generates."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import process
from conversation import MAIN, NEIGHBOUR, Call, Conversation, Part, Step
from trial import CHECKPOINT_NOISE, Trial

PROMPT_TOKENS = 100


def steps(talk: Conversation, batch: int, prompt: tuple[int, ...]) -> list[Step]:
    talk.lengths = {NEIGHBOUR: 0, MAIN: 0}
    talk.rng.seed(0)
    return [
        *(talk.batch(Part.NEIGHBOUR_BEFORE, NEIGHBOUR, talk.draw(batch)) for _ in range(3)),
        talk.batch(Part.PROMPT, MAIN, prompt),
        *talk.generate(Part.REPLY, MAIN),
        Call(Part.REMOVAL, f"remove {NEIGHBOUR} 0"),
        *talk.generate(Part.ANSWER, MAIN),
    ]


def problems(trial: Trial, kvkeep: Path, work: Path) -> Iterator[str]:
    talk, batch = Conversation(trial.case), trial.case.batch
    prompts = [talk.draw(PROMPT_TOKENS) for _ in range(2)]
    same, other = (steps(talk, batch, prompt) for prompt in prompts)
    with TemporaryDirectory(dir=work) as folder:
        command = [str(kvkeep), "run", "--dir", f"{folder}/cache", "--", *trial.command]
        moved = process.run("moved", command, same)
    stock = process.run("stranded", trial.command, same).log_probabilities(Part.ANSWER)
    control = process.run("other rows", trial.command, other)
    error, control_error = (
        float(np.abs(run.log_probabilities(Part.ANSWER) - stock).max()) for run in (moved, control)
    )
    print(f"  after a move it differs by {error:.3g}, and the control by {control_error:.3g}")
    if "kvkeep: defragmented the KV cache" not in moved.log:
        yield "the stranded sequence was not moved"
    # Other cells mean another order of sums.
    if not error <= CHECKPOINT_NOISE < control_error / 2:
        yield f"the moved sequence differs from stock by {error:.3g}"
    yield from moved.complaints()
