"""A small OpenAI-compatible server on loopback."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Mock(ThreadingHTTPServer):
    """`answer(body)` gives a text, a dict that changes a whole reply's choice, or a status and a body."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.model = f"http://127.0.0.1:{self.server_port}/v1", None
        self.answer, self.requests, self.lock, self.busy, self.peak = lambda body: "OK", [], threading.Lock(), 0, 0


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body |= {"path": self.path, "auth": self.headers["Authorization"]}
        body["text"] = body.get("prompt") or body["messages"][-1]["content"]
        with mock.lock:
            mock.requests.append(body)
            mock.busy += 1
            mock.peak = max(mock.peak, mock.busy)
        answer = mock.answer(body)
        with mock.lock:
            mock.busy -= 1
        if isinstance(answer, str):
            answer = {"text": answer} if "prompt" in body else {"message": {"content": answer}}
        if isinstance(answer, dict):
            whole = {"choices": [{"finish_reason": "stop", **answer}], "model": mock.model or body["model"]}
            answer = 200, whole | {"usage": {"completion_tokens": answer.get("tokens", 5)}}
        status, data = answer[0], json.dumps(answer[1]).encode()
        with suppress(ConnectionError):  # The client may have dropped the request.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    pytest.importorskip("openai")
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
