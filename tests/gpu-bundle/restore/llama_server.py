"""A llama-server on loopback, and the times of its requests."""

import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from process import Hit, hits_in

START_SECONDS = 120


@dataclass(frozen=True)
class Reply:
    """Times are in milliseconds."""

    tokens: list[int]
    # By the server's own clock.
    prefill: float
    generation: float
    # By the client's.
    latency: float
    hits: list[Hit]


@dataclass(frozen=True)
class Server:
    port: int
    log: Path

    def ask(self, path: str, body: bytes | None = None) -> Any:  # noqa: ANN401
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.port}{path}", body) as response:
            return json.load(response)

    def is_ready(self) -> bool:
        try:
            return bool(self.ask("/health"))
        except (urllib.error.URLError, ConnectionError):
            return False

    def complete(self, prompt: list[int], count: int) -> Reply:
        request = {
            "prompt": prompt,
            "n_predict": count,
            "temperature": 0,
            "ignore_eos": True,
            "return_tokens": True,
            "response_fields": ["tokens", "timings"],
        }
        body = json.dumps(request).encode()
        known = len(self.hits())
        began = time.perf_counter()
        answer = self.ask("/completion", body)
        latency = (time.perf_counter() - began) * 1000
        timings = answer["timings"]
        hits = self.hits()[known:]
        return Reply(answer["tokens"], timings["prompt_ms"], timings["predicted_ms"], latency, hits)

    def hits(self) -> list[Hit]:
        return hits_in(self.log.read_text(errors="replace"))


@contextmanager
def serving(command: list[str], log: Path) -> Iterator[Server]:
    """Prints the end of the server's log if anything fails meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(free.getsockname()[1], log)
    address = ["--host", "127.0.0.1", "--port", str(server.port)]
    with (
        log.open("w") as file,
        subprocess.Popen(command + address, stdout=file, stderr=file) as child,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not server.is_ready():
                if child.poll() is not None or time.monotonic() > deadline:
                    raise ChildProcessError("the server has not started")
                time.sleep(0.05)
            yield server
        except Exception:
            print(*log.read_text(errors="replace").splitlines()[-20:], sep="\n")
            raise
        finally:
            child.terminate()
