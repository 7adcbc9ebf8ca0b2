"""A proxy between an agent and llama-server that dictates the replies, and counts the prompts.

A model with random weights calls no tool, so dictate.c takes the place of its sampler. The server
still renders each prompt, decodes the reply, and parses and streams it. No request is changed.
"""

import json
from array import array
from http.client import HTTPConnection, HTTPResponse
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import TextIO

from coding_agents import PORT

SERVER_PORT = PORT + 1
GENERATING = ("/chat/completions", "/messages", "/responses")
# For a request without tools, such as for a conversation's title.
SIDE_REPLY = "A title is wanted.\n</think>\n\nReading the code"


def call(method: str, path: str, body: bytes) -> HTTPResponse:
    connection = HTTPConnection("127.0.0.1", SERVER_PORT)
    connection.request(method, path, body, {"Connection": "close"})
    return connection.getresponse()


class Prompter(HTTPServer):
    """Takes one request at a time, so that the tokens counted meanwhile are that request's."""

    def __init__(self, folder: Path, recording: TextIO) -> None:
        super().__init__(("127.0.0.1", PORT), Relay)
        self.count_file = folder / "count"
        self.count_file.write_text("")
        self.reply_file = folder / "reply"
        self.recording = recording
        # What the model says to the next requests that have tools.
        self.replies: list[str] = []
        # The prompt tokens that were computed for each request.
        self.computed: list[int] = []


class Relay(BaseHTTPRequestHandler):
    server: Prompter

    def do_GET(self) -> None:
        self.relay(b"")

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.path.split("?")[0].endswith(GENERATING):
            self.relay(body)
            return
        prompter = self.server
        print(body.decode(), file=prompter.recording, flush=True)
        text = prompter.replies.pop(0) if json.loads(body).get("tools") else SIDE_REPLY
        query = json.dumps({"content": f"{text}<|im_end|>"}).encode()
        tokens = json.load(call("POST", "/tokenize", query))["tokens"]
        prompter.reply_file.write_bytes(array("i", reversed(tokens)))

        before = prompter.count_file.stat().st_size
        self.relay(body)
        # A reply's last token is not decoded.
        prompter.computed.append(prompter.count_file.stat().st_size - before - (len(tokens) - 1))

    def relay(self, body: bytes) -> None:
        response = call(self.command, self.path, body)
        answer = response.read()
        self.send_response(response.status)
        self.send_header("Content-Type", response.getheader("Content-Type", "text/plain"))
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, format: str, *args: object) -> None:
        pass
