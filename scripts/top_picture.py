"""Draws `kvkeep top` as an SVG: the real screen in tmux, with three real servers behind it."""

import argparse
import contextlib
import html
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import unicodedata
import urllib.request
from collections.abc import Iterator
from pathlib import Path

COLUMNS, ROWS = 114, 22
CELL, LINE, MARGIN = 8.4, 18, 14
BACKGROUND, FOREGROUND = "#1c1f26", "#d7dae0"
COLOURS = {2: "#7f8694", 31: "#f0717a", 32: "#98c379", 33: "#e5c07b", 36: "#56b6c2"}
BOLD, INVERSE = 1, 7
ROOT = Path(__file__).resolve().parent.parent


@contextlib.contextmanager
def server(command: list[str], options: str) -> Iterator[int]:
    """Runs a server on loopback, and gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, *f"--port {port} -c 4096 -t 1 -np 1 --cache-ram 0 {options}".split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(port):
                assert process.poll() is None, "the server did not start"
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def is_ready(port: int) -> bool:
    try:
        ask(port, "/health", None)
    except OSError:
        return False
    return True


def ask(port: int, path: str, body: dict[str, object] | None) -> dict[str, str]:
    data = json.dumps(body).encode() if body else None
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", data) as response:
        return dict(json.load(response))


def complete(port: int, prompt: str) -> str:
    body = {"prompt": prompt, "n_predict": 4, "temperature": 0}
    return prompt + ask(port, "/completion", body)["content"]


def play(first: int, second: int, other: int) -> None:
    """Agents share a text, one goes on, a date changes, and one server has other settings."""
    story, chat = ((ROOT / f"benches/texts/{it}.txt").read_text() for it in ["story", "chat"])
    system = "You answer questions on this story.\n" + story[:2400]
    turn = complete(first, f"{system}\nWho is it about?")
    complete(second, f"{system}\nWhere does it begin?")
    complete(other, f"{system[:400]}\nWho is it about?")
    complete(first, f"Today is Monday.\n{chat[:300]}")
    turn = complete(second, f"{turn}\nAnd what happens next?")
    complete(second, f"Today is Tuesday.\n{chat[:300]}")
    complete(first, f"{system}\nWhere does it begin?")
    for port, question in [(second, "Sum it up."), (first, "Is it sad?"), (second, "Name it.")]:
        complete(port, f"{system}\n{question}")


def capture(kvkeep: Path, scratch: Path, folder: Path) -> str:
    """The screen with its escape sequences, from a tmux of our own."""
    tmux = ["tmux", "-f", os.devnull, "-S", str(scratch / "tmux")]
    size = ["-x", str(COLUMNS), "-y", str(ROWS)]
    top = ["env", "-u", "NO_COLOR", "LC_ALL=C.UTF-8", str(kvkeep), "top", "--dir", str(folder)]
    subprocess.run([*tmux, "-u", "new-session", "-d", *size, *top], check=True)
    try:
        screen = ""
        while "MISS" not in screen:
            time.sleep(1)
            screen = subprocess.check_output([*tmux, "capture-pane", "-e", "-N", "-p"], text=True)
        return screen
    finally:
        subprocess.run([*tmux, "kill-server"], check=False)


def shapes(screen: str) -> Iterator[str]:
    """Each word stands in its own cells, so that columns align in any font."""
    styles: set[int] = set()
    for row, line in enumerate(screen.splitlines()):
        column, y = 0, MARGIN + row * LINE
        for codes, text in re.findall(r"\x1b\[([\d;]*)m|(█+|░+| +|[^ █░\x1b]+)", line):
            for code in [] if text else [int(code or 0) for code in codes.split(";")]:
                ended = {0: styles, 39: set(range(30, 38))}.get(code, set())
                styles = (styles | {code}) - ended - {0}
            colour = next((COLOURS[code] for code in sorted(styles) if code in COLOURS), FOREGROUND)
            cells = sum(2 if unicodedata.east_asian_width(it) in "WF" else 1 for it in text)
            x, width, column = MARGIN + column * CELL, cells * CELL, column + cells
            is_bar = text.startswith(("█", "░"))
            if text and (is_bar or INVERSE in styles):
                fill = "#353a45" if text[0] == "░" else colour
                box = f'x="{x:.1f}" y="{y + 1}" width="{width + 0.5:.1f}" height="{LINE - 2}"'
                yield f'<rect {box} fill="{fill}"/>'
            if text.strip() and not is_bar:
                look = f'fill="{BACKGROUND if INVERSE in styles else colour}"'
                look += ' font-weight="bold"' if BOLD in styles else ""
                yield f'<text x="{x:.1f}" y="{y + 14}" {look}>{html.escape(text)}</text>'


def svg(screen: str) -> str:
    width, height = round(COLUMNS * CELL) + 2 * MARGIN, ROWS * LINE + 2 * MARGIN
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="14">'
        f'<rect width="{width}" height="{height}" rx="6" fill="{BACKGROUND}"/>'
    )
    return "".join([head, *shapes(screen), "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["kvkeep", "llama_server", "model", "out"]:
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as servers:
        folder = Path(scratch) / "kvkeep"
        run = [args.kvkeep, "run", "--dir", folder, "--disk", "64MiB", "--ram", "32MiB", "--"]
        command = [str(word) for word in [*run, args.llama_server, "-m", args.model]]
        play(*(servers.enter_context(server(command, it)) for it in ["", "", "-ctk q8_0"]))
        args.out.write_text(svg(capture(args.kvkeep.resolve(), Path(scratch), folder)))


if __name__ == "__main__":
    main()
