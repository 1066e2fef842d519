"""Stands before the real S3 server, and makes it fail in the way that a request's path names."""

import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

ERRORS = {"throttling": (503, "SlowDown"), "denying": (403, "AccessDenied"), "expired": (400, "ExpiredToken")}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        text = f"{self.path} {self.headers['Authorization']}"
        fault = next((name for name in list(self.server.faults) if name in text), None)
        self.server.met.append(fault)
        if fault == "down":
            self.close_connection = True
        elif fault in ERRORS:
            self.answer(ERRORS[fault][0], [], f"<Error><Code>{ERRORS[fault][1]}</Code></Error>".encode())
        else:
            time.sleep(2 if fault == "slow" else 0)
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            with closing(HTTPConnection(self.server.upstream, timeout=60)) as connection:
                connection.request(self.command, self.path, body, headers)
                response = connection.getresponse()
                self.answer(response.status, response.getheaders(), response.read(), fault == "cutting")
            if fault == "cutting":
                self.server.faults.discard(fault)

    def answer(self, status, headers, body, cut=False):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection |= cut

    do_GET = do_PUT = do_POST = do_DELETE = forward


@contextmanager
def unreliable(endpoint):
    """Gives the server. Its `faults` are the names that count for now, and `met` has the fault of each request."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.upstream, server.faults, server.met = urlsplit(endpoint).netloc, set(), []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
