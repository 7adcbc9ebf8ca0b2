"""Checks in each case that a restored prefix gives the answers of stock llama.cpp, and times it."""

import argparse
import subprocess
import sys
from pathlib import Path

import dense_model
import random_model
import trial
from cases import all_cases
from conversation import Part
from trial import SECOND_TURN, Trial


def model_file(name: str, work: Path) -> Path:
    """Generates a model, unless an earlier case has."""
    path = work / f"{name}.gguf"
    if not path.exists():
        if name in dense_model.SHAPES:
            dense_model.write(dense_model.SHAPES[name], path)
        else:
            subprocess.run([sys.executable, random_model.__file__, name, path], check=True)
    return path


def evidence(done: Trial) -> str:
    second = done.second
    launches = sum(result.cuda_graph_launches for result in second.results)
    return (
        f"computed {second.computed_tokens()} of {second.given_tokens()} tokens, "
        f"launched {launches} CUDA graphs, "
        f"differs from stock by {done.difference(second, *SECOND_TURN):.3g} "
        f"and the control by {done.difference(done.control, *SECOND_TURN):.3g}"
    )


def print_times(trials: list[Trial]) -> None:
    """One run of each. The last three columns are times to the first token."""
    header = "model", "tokens", "restore ms", "GB/s", "prefill ms", "restored ms", "warm slot ms"
    rows: list[tuple[str, ...]] = [header, ("-" * 12,) * len(header)]
    for done in trials:
        [hit] = done.second.hits()
        figures = (
            hit.milliseconds,
            hit.size / hit.milliseconds / 1e6,
            done.stock.milliseconds(Part.PROMPT),
            done.second.milliseconds(Part.PROMPT, Part.QUESTION),
            done.stock.milliseconds(Part.QUESTION),
        )
        rows.append((done.case.model, str(hit.tokens), *(f"{figure:.1f}" for figure in figures)))
    for row in rows:
        print("|", " | ".join(f"{cell:>12}" for cell in row), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kvkeep", type=Path, required=True)
    parser.add_argument("--decoder", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="a folder for models and caches")
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--size", choices=["full", "quick"], required=True)
    parser.add_argument("--cases", default="", help="only those with this text in their name")
    args = parser.parse_args()

    cases = [case for case in all_cases(args.size == "quick") if args.cases in case.name]
    if not cases:
        sys.exit(f"no case has '{args.cases}' in its name")

    passed = []
    for case in cases:
        print(case.name)
        try:
            model = model_file(case.model, args.work)
            done = trial.run(case, args.kvkeep, args.decoder, model, args.work)
        except subprocess.CalledProcessError as error:
            print(f"  FAILED: {error}")
            continue
        print(f"  {evidence(done)}")
        problems = list(done.problems(on_gpu=args.device == "cuda"))
        for problem in problems:
            print(f"  FAILED: {problem}")
        if not problems:
            passed.append(done)

    if timed := [done for done in passed if done.case.timed]:
        print_times(timed)
    print(f"{len(passed)} of {len(cases)} cases passed")
    sys.exit(len(passed) != len(cases))


if __name__ == "__main__":
    main()
