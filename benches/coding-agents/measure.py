"""Counts the prompt tokens that llama-server computes for coding agents, stock and with kvkeep.

docs/agents.md has the method. Run it with `make bench-coding-agents`, which leaves it no network.
"""

import argparse
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from coding_agents import AGENTS, Agent
from prompter import SERVER_PORT, Prompter

# The questions of each run of the server: for a new conversation, or for more in the latest one.
RUNS = ["new new more", "more new", "new more new", "more new new"]
# The project that the agents are asked about is these lines, in files of equal length.
TEXT = Path(__file__).parents[1] / "texts/code.txt"
FILES = 2 * len(" ".join(RUNS).split())
THOUGHT = "I should see what the code does before I say anything about it.\n</think>\n\n"
ANSWER = "I have read both files. Neither has a mistake that I can see, so I have changed nothing."


def git(project: Path, *arguments: str) -> None:
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@localhost"]
    variables = {"PATH": os.environ["PATH"]}
    subprocess.run(["git", *identity, *arguments], cwd=project, env=variables, check=True)


def set_up(agent: Agent, home: Path) -> Path:
    """Makes a home folder with nothing but the agent's settings and a project, and returns that."""
    shutil.rmtree(home, ignore_errors=True)
    lines = TEXT.read_text().splitlines(keepends=True)
    size = len(lines) // FILES
    files = {f"project/part{n}.txt": "".join(lines[n * size :][:size]) for n in range(FILES)}
    for name, content in (files | agent.files).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(content)
    git(home / "project", "init", "--quiet", "--initial-branch=main")
    git(home / "project", "add", ".")
    return home / "project"


def ask(args: argparse.Namespace, agent: Agent, prompter: Prompter, kind: str, number: int) -> None:
    """The model reads two files, one after the other, and answers."""
    home = args.out / "home"
    paths = [home / f"project/part{2 * number + index}.txt" for index in range(2)]
    tool, name, value = agent.read
    call = f"<tool_call>\n<function={tool}>\n<parameter={name}>\n{value}\n</parameter>\n</function>"
    prompter.replies = [f"{THOUGHT}{call.format(path)}\n</tool_call>" for path in paths]
    prompter.replies.append(THOUGHT + ANSWER)
    command = (agent.start if kind == "new" else agent.resume).split()
    command.append(f"Is {paths[0].name} right, and does {paths[1].name} agree with it?")
    variables = {"HOME": str(home), "PATH": f"{args.agents}:{os.environ['PATH']}"}
    done = subprocess.run(
        command,
        cwd=home / "project",
        env=variables | agent.variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    if prompter.replies or ANSWER not in done.stdout:
        raise SystemExit(f"{command[0]} did not get to the answer:\n{done.stdout}{done.stderr}")


@contextmanager
def serving(
    args: argparse.Namespace, launcher: list[str], prompter: Prompter, log: Path
) -> Iterator[None]:
    command = [*launcher, args.llama_server, "--model", args.model, "--port", str(SERVER_PORT)]
    command += ["--ctx-size", "65536", "--threads", "1"]
    variables = {
        "LD_PRELOAD": args.preload,
        "COUNT_FILE": prompter.count_file,
        "REPLY_FILE": prompter.reply_file,
    }
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=variables, stdout=file, stderr=file) as server,
    ):
        try:
            while "listening on" not in log.read_text(errors="replace"):
                if server.poll() is not None:
                    raise SystemExit(f"the server did not start: see {log}")
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


def measure(args: argparse.Namespace, name: str, arm: str) -> list[int]:
    """The prompt tokens computed for each request."""
    agent = AGENTS[name]
    project = set_up(agent, args.out / "home")
    cache = args.out / "cache"
    shutil.rmtree(cache, ignore_errors=True)
    launcher = [args.kvkeep, "run", "--dir", str(cache), "--"] if arm == "kvkeep" else []
    runs = [" ".join(RUNS)] if args.no_restarts else RUNS
    numbers = iter(range(FILES))
    with (
        (args.out / f"{name}-{arm}.jsonl").open("w") as recording,
        Prompter(args.out, recording) as prompter,
    ):
        threading.Thread(target=prompter.serve_forever, daemon=True).start()
        for index, run in enumerate(runs):
            with serving(args, launcher, prompter, args.out / f"{name}-{arm}-{index}.log"):
                for kind, number in zip(run.split(), numbers, strict=False):
                    # Some agents put the repository's state into their prompt.
                    git(project, "commit", "--quiet", "--allow-empty", f"--message=Step {number}")
                    ask(args, agent, prompter, kind, number)
        prompter.shutdown()
    (args.out / f"{name}-{arm}.txt").write_text(f"{prompter.computed}\n")
    return prompter.computed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ["--kvkeep", "--llama-server", "--model", "--preload", "--agents", "--out"]:
        parser.add_argument(option, required=True, type=lambda path: Path(path).absolute())
    parser.add_argument("--only", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--no-restarts", action="store_true", help="keep one server throughout")
    args = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("the agents must have no network but loopback: use `unshare --net`")
    args.out.mkdir(parents=True, exist_ok=True)

    print("| Agent | Requests | Stock | kvkeep | Fewer |\n" + "|---" * 5 + "|")
    for name in args.only:
        stock, cached = (measure(args, name, arm) for arm in ["stock", "kvkeep"])
        cells = [f"{count:,}" for count in [len(stock), sum(stock), sum(cached)]]
        print(f"| {name} | {' | '.join(cells)} | {1 - sum(cached) / sum(stock):.0%} |", flush=True)


if __name__ == "__main__":
    main()
