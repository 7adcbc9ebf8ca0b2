"""Measures `kvkeep bench serve` itself: its timings beside k6's, and its own cost."""

import argparse
import json
import resource
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from paced_server import PacedServer

PROMPT = "The lighthouse keeper climbed the stairs, lit the lamp, and began his story. Long ago,"
REPLY_TOKENS = 12
# Each client sends this many requests in a round. A new process's first one is left out.
REQUESTS = 3
TIMES = ["ttft_ms", "tpot_ms", "latency_ms"]

Request = dict[str, Any]


def with_kvkeep(kvkeep: str, url: str, options: str) -> list[Request]:
    command = [kvkeep, "bench", "serve", "--json", "--url", url, *options.split()]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    if report["summary"]["failed"]:
        raise SystemExit(f"requests to {url} have failed")
    return list(report["requests"])


def with_k6(k6: str, url: str) -> list[Request]:
    body = {"prompt": PROMPT, "max_tokens": REPLY_TOKENS, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    variables = {"URL": url, "REQUESTS": REQUESTS, "BODY": json.dumps(body)}
    command = [k6, "run", "--quiet", "--no-usage-report", "--address=", "--log-format=raw"]
    command += [f"--env={name}={value}" for name, value in variables.items()]
    command.append(str(Path(__file__).with_name("k6.js")))
    log = subprocess.run(command, capture_output=True, check=True, text=True).stderr
    return [json.loads(line) for line in log.splitlines()]


def agreement(args: argparse.Namespace, name: str, url: str) -> None:
    """The clients take turns, so that the machine's drift is the same for both."""
    ours: list[Request] = []
    theirs: list[Request] = []
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as text:
        print(PROMPT, end="", file=text, flush=True)
        options = f"--dataset {text.name} --request-from-text --max-tokens {REPLY_TOKENS}"
        options += f" --requests {REQUESTS} --arrivals static --concurrency 1"
        for _ in range(args.rounds):
            ours += with_kvkeep(args.kvkeep, url, options)[1:]
            theirs += with_k6(args.k6, url)[1:]
    for field in TIMES:
        mine, k6 = (median(request[field] for request in client) for client in (ours, theirs))
        print(f"| {name} | {field} | {mine:.2f} | {k6:.2f} | {mine / k6:.3f} |", flush=True)


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def overhead(kvkeep: str) -> None:
    server, before = PacedServer(0.02, 0.005), processor_seconds()
    options = "--requests 2000 --lengths fixed --prompt-tokens 1024 --output-tokens 8"
    requests = with_kvkeep(kvkeep, server.url, f"{options} --arrivals poisson --qps 200")
    cost_ms = (processor_seconds() - before) * 1e3 / len(requests)

    late = [request["queue_ms"] for request in requests]
    at_server = median(ttft for _, ttft in server.served) * 1e3
    added = median(request["ttft_ms"] for request in requests) - at_server
    arrivals = [arrival for arrival, _ in server.served]
    planned = (requests[-1]["arrival_ms"] - requests[0]["arrival_ms"]) / 1e3
    print("\n| At 200 requests a second | |\n|---|---|")
    print(f"| Processor time for a request, reports included | {cost_ms:.2f} ms |")
    print(f"| Sent late, median | {median(late):.2f} ms |")
    print(f"| Sent late, p99 | {quantiles(late, n=100)[-1]:.2f} ms |")
    print(f"| Median TTFT, less the server's own | {added:.2f} ms |")
    print(f"| Rate at the server / planned | {planned / (max(arrivals) - min(arrivals)):.4f} |")


@contextmanager
def llama_server(program: str, model: str) -> Iterator[str]:
    """A server that computes every prompt anew, and leaves a core to the clients."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -t 1 -np 1 -c 512 --no-cache-prompt --cache-ram 0"
    url, direct = f"http://127.0.0.1:{port}", urllib.request.ProxyHandler({})
    with subprocess.Popen([program, "-m", model, "--log-disable", *options.split()]) as server:
        try:
            while True:
                try:
                    urllib.request.build_opener(direct).open(f"{url}/health").close()
                    break
                except OSError:
                    if server.poll() is not None:
                        raise SystemExit(f"{program} failed to start") from None
                    time.sleep(0.1)
            yield url
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ["--kvkeep", "--k6", "--llama-server", "--model"]:
        parser.add_argument(option, required=True, metavar="PATH")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    print("| Server | Median of | kvkeep | k6 | Ratio |\n|---|---|---|---|---|")
    with llama_server(args.llama_server, args.model) as url:
        agreement(args, "llama-server", url)
    agreement(args, "paced", PacedServer(0.05, 0.005).url)
    overhead(args.kvkeep)


if __name__ == "__main__":
    main()
