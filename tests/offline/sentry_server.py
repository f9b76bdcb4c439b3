"""A Sentry server on loopback that answers from a script, and helpers to fill and read a spool."""

import contextlib
import gzip
import json
import threading
import uuid
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from sentry_sdk.envelope import Envelope


@dataclass
class Received:
    method: str
    path: str
    headers: Message
    body: bytes
    status: int

    @property
    def event(self):
        if self.path.endswith("/store/"):
            return json.loads(self.body)
        return Envelope.deserialize(self.body).get_event() or {}


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        request = Received(self.command, self.path, self.headers, body, 0)
        answer = self.server.script(request)
        request.status, headers, text = (answer, {}, b"") if isinstance(answer, int) else (*answer, b"")[:3]
        self.server.requests.append(request)
        with contextlib.suppress(OSError):
            self.send_response(request.status)
            for name, value in {**headers, "Content-Length": len(text)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(text)

    do_POST = do_HEAD = do_CONNECT = _answer

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """`script(request)` returns a status, or a status with headers and perhaps a body."""

    daemon_threads = False  # so that closing the server waits for the requests' threads

    def __init__(self, script=lambda request: 200):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = script, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.dsn = f"http://key@127.0.0.1:{self.server_port}/7"
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()

    def __exit__(self, *_):
        self.shutdown()
        self._thread.join()
        self.server_close()

    @property
    def accepted(self):
        return [r.event["message"] for r in self.requests if r.method == "POST" and r.status == 200 and r.event]


def put(folder, message, dsn, kind="event", **headers):
    """Write an envelope in the documented format, by hand: files of the first release must stay readable."""
    folder.mkdir(parents=True, exist_ok=True)
    event_id = uuid.uuid4().hex
    payload = json.dumps({"event_id": event_id, "message": message})
    lines = [json.dumps({"event_id": event_id, "dsn": dsn, **headers})]
    lines += [json.dumps({"type": kind, "length": len(payload)}), payload, ""]
    path = folder / f"{len(list(folder.iterdir())):019}-{event_id[:12]}.envelope"
    path.write_text("\n".join(lines))
    return path


def events(folder):
    """The events in a spool, as sentry-sdk's own reader sees them."""
    found = (Envelope.deserialize(path.read_bytes()).get_event() for path in sorted(Path(folder).glob("*.envelope")))
    return [event for event in found if event]


def messages(folder):
    return sorted(event["message"] for event in events(folder))
