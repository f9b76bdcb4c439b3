"""A local server for Apprise's JSON webhook. Use it on an island."""

import contextlib
import http.server
import json
import threading


@contextlib.contextmanager
def inbox():
    """Yields its URL and the messages so far. It never answers a request for the path `/silent`."""
    messages, closing = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/silent":
                closing.wait()
                return
            messages.append(message)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"json://127.0.0.1:{server.server_port}", messages
        finally:
            closing.set()
            server.shutdown()
