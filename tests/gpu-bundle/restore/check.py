"""Checks in each case that a restored prefix gives the answers of stock llama.cpp, and times it."""

import argparse
import subprocess
import sys
from collections.abc import Iterable

import arguments
import lossy
import pool
import stranded
import times
import trial
from cases import Case, all_cases
from models import model_file
from trial import SECOND_TURN, Trial


def evidence(done: Trial) -> str:
    second = done.second
    launches = sum(result.cuda_graph_launches for result in second.results)
    return (
        f"computed {second.computed_tokens()} of {second.given_tokens()} tokens, "
        f"launched {launches} CUDA graphs, "
        f"differs from stock by {done.difference(second, *SECOND_TURN):.3g} "
        f"and the control by {done.difference(done.control, *SECOND_TURN):.3g}"
    )


def passes(problems: Iterable[str]) -> bool:
    """Prints the problems, if there are any."""
    failures = [f"  FAILED: {problem}" for problem in problems]
    for failure in failures:
        print(failure)
    return not failures


def check(case: Case, args: argparse.Namespace, rows: list[times.Row]) -> bool:
    """Whether a case passes. Adds the times of each restore that was right, whatever follows."""
    model = model_file(case.model, args.work)
    done = trial.run(case, args.kvkeep, args.decoder, model, args.work)
    print(f"  {evidence(done)}")
    if not passes(done.problems(on_gpu=args.device == "cuda")):
        return False
    if case.lossy and not passes(lossy.problems(done, args.kvkeep, args.work)):
        return False
    if case.stranded and not passes(stranded.problems(done, args.kvkeep, args.work)):
        return False
    if case.timed:
        rows += times.of_trial(done)
    failures = 0
    for tier in case.pools:
        pooled = pool.run(done, tier, args.kvkeep, args.work)
        if passes(pooled.problems()):
            rows += times.of_pool(pooled)
        else:
            failures += 1
    return failures == 0


def main() -> None:
    args = arguments.parse(__doc__, "--decoder")
    known = all_cases(quick=args.size == "quick", on_gpu=args.device == "cuda")
    cases = arguments.chosen(known, args.cases)

    passed = 0
    rows: list[times.Row] = []
    for case in cases:
        print(case.name)
        try:
            passed += check(case, args, rows)
        except subprocess.CalledProcessError as error:
            print(f"  FAILED: {error}")

    if rows:
        times.print_table(times.HEADER, rows)
    print(f"{passed} of {len(cases)} cases passed")
    sys.exit(passed != len(cases))


if __name__ == "__main__":
    main()
