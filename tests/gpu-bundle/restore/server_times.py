"""Times misses and hits in llama-server, beside a stock server that takes turns with it."""

import argparse
import random
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import arguments
from llama_server import Reply, Server, serving
from models import model_file
from random_model import FIRST_WORD, VOCABULARY
from times import Row, print_table

REPLY, OWN_TOKENS = 128, 12
HEADER = (
    *("case", "server", "miss ms", "/ stock", "generation / stock"),
    *("hit ms", "/ warm slot", "restore ms", "bookkeeping ms"),
)


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    tokens: int
    options: Sequence[str] = ()
    prompts: int = 3
    # How long the writer gets to finish, so that it does not slow the next server down.
    pause_seconds: float = 0.8


FULL = (
    # These rows are 882 MB.
    Case("dense-7b", "dense-7b", 28_930, ["-ctk", "q8_0", "-ctv", "q8_0"], prompts=5),
    # These models are so small that a large GPU waits for llama.cpp's thread.
    Case("dense-1b", "dense-1b", 30_000),
    Case("hybrid", "conversation", 30_000),
    Case("hybrid-mtp", "conversation", 30_000, ["--spec-type", "draft-mtp"]),
)
QUICK = (Case("dense-small", "dense-small", 600, prompts=1, pause_seconds=0.3),)


@dataclass
class Arm:
    """A way to run the server. Unless it is stock, it is named after the tier that it hits in."""

    name: str
    command: list[str]
    misses: list[Reply] = field(default_factory=list)
    next_turns: list[list[int]] = field(default_factory=list)
    hits: list[Reply] = field(default_factory=list)

    def take_turn(self, server: Server, case: Case, seed: int) -> None:
        prompt = words(seed, case.tokens)
        self.misses.append(server.complete(prompt, REPLY))
        self.next_turns.append(prompt + self.misses[-1].tokens + words(-seed, OWN_TOKENS))
        time.sleep(case.pause_seconds)
        self.go_on(server, case, self.next_turns[-1])

    def go_on(self, server: Server, case: Case, next_turn: list[int]) -> None:
        if self.name != "stock":
            empty_slot(server)
        self.hits.append(reply := server.complete(next_turn, 1))
        restored = sum(hit.tokens for hit in reply.hits if self.name in hit.source.split("+"))
        if self.name != "stock" and restored < case.tokens:
            sys.exit(f"{case.name}: {restored} tokens came from {self.name}: {reply.hits}")
        time.sleep(case.pause_seconds)

    def row(self, case: Case, stock: "Arm") -> Row:
        def against_stock(figure: str, replies: str) -> str:
            pairs = zip(getattr(self, replies), getattr(stock, replies), strict=False)
            ratios = [getattr(ours, figure) / getattr(its, figure) for ours, its in pairs]
            return f"{median(ratios):.3f}" if ratios else ""

        def middle(times: list[float]) -> str:
            return f"{median(times):.1f}" if times else ""

        restores = [hit for reply in self.hits for hit in reply.hits]
        return (
            *(case.name, self.name, middle([reply.prefill for reply in self.misses])),
            *(against_stock("prefill", "misses"), against_stock("generation", "misses")),
            *(middle([reply.latency for reply in self.hits]), against_stock("latency", "hits")),
            middle([hit.milliseconds for hit in restores]),
            middle([hit.bookkeeping for hit in restores]),
        )


def words(seed: int, count: int) -> list[int]:
    """Ordinary tokens of any of the models."""
    return random.Random(str(seed)).choices(range(FIRST_WORD, VOCABULARY), k=count)


def empty_slot(server: Server) -> None:
    server.complete(words(0, 20), 1)


def warm_up(server: Server, case: Case) -> None:
    """The first decodes of each size load their kernels, and the very first attaches kvkeep."""
    server.complete(words(1, min(case.tokens, 3000)), 8)


def measure(case: Case, args: argparse.Namespace, scratch: Path) -> list[Row]:
    plain = [str(args.server), "-m", str(model_file(case.model, args.work)), *case.options]
    plain += ["-c", str(case.tokens + 1024), "-np", "1", "-fa", "on", "--cache-ram", "0"]

    def cached(tier: str, folder: str, *options: str) -> Arm:
        budgets = ["--dir", str(scratch / folder), "--disk", "16GiB", "--ram", "4GiB", *options]
        return Arm(tier, [str(args.kvkeep), "run", *budgets, "--", *plain])

    stock, ram, disk = Arm("stock", plain), cached("ram", "first"), cached("disk", "first")
    arms = [stock, ram]
    if args.device == "cuda":
        arms.append(cached("gpu", "second", "--gpu", "4GiB"))
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(it.command, scratch / it.name)) for it in arms]
        for server in servers:
            warm_up(server, case)
        for seed in range(2, 2 + case.prompts):
            for arm, server in zip(arms, servers, strict=True):
                arm.take_turn(server, case, seed)
    with serving(disk.command, scratch / disk.name) as server:
        warm_up(server, case)
        for next_turn in ram.next_turns:
            disk.go_on(server, case, next_turn)
    return [arm.row(case, stock) for arm in (*arms, disk)]


def main() -> None:
    args = arguments.parse(__doc__, "--server")
    cases = arguments.chosen(QUICK if args.size == "quick" else FULL, args.cases)
    rows: list[Row] = []
    for case in cases:
        print(case.name)
        with TemporaryDirectory(dir=args.work) as scratch:
            rows += measure(case, args, Path(scratch))
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
