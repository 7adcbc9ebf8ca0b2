"""A server with OpenAI's API that computes nothing, and sends tokens at set times."""

import asyncio
import json
import socket
import time
from threading import Thread
from typing import Any

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"


def event(chunk: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(chunk)}\n\n".encode()


class PacedServer:
    """Runs on loopback, on a thread of its own, until the program ends."""

    def __init__(self, first_token_s: float, next_token_s: float) -> None:
        self.first_token_s, self.next_token_s = first_token_s, next_token_s
        # For each request: when it had been read, and the seconds from then to its first token.
        self.served: list[tuple[float, float]] = []
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        Thread(target=lambda: asyncio.run(self.serve(listener)), daemon=True).start()

    async def serve(self, listener: socket.socket) -> None:
        await (await asyncio.start_server(self.answer, sock=listener, backlog=1024)).serve_forever()

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        if head.startswith(b"post"):
            length = int(head.partition(b"content-length:")[2].split()[0])
            await self.stream(json.loads(await reader.readexactly(length))["max_tokens"], writer)
        else:
            writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def stream(self, tokens: int, writer: asyncio.StreamWriter) -> None:
        arrival, token = time.monotonic(), event({"choices": [{"text": " a"}]})
        await asyncio.sleep(self.first_token_s)
        self.served.append((arrival, time.monotonic() - arrival))
        writer.write(HEAD + token)
        for _ in range(tokens - 1):
            await asyncio.sleep(self.next_token_s)
            writer.write(token)
        usage = {"prompt_tokens": 1, "completion_tokens": tokens}
        writer.write(event({"choices": [{"finish_reason": "length"}], "usage": usage}))
        writer.write(b"data: [DONE]\n\n")
