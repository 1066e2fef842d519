"""Stands before the real S3 server, as a server that is not AWS's: over HTTPS, and with no use for trailers."""

from __future__ import annotations

import ssl
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from tests.faults.unreliable import _Handler


class _Strict(_Handler):
    def forward(self):
        self.server.requests.append((self.command, self.path))
        if "aws-chunked" in self.headers.get("Content-Encoding", ""):
            self.close_connection = True
            self.answer(400, [], b"<Error><Code>InvalidArgument</Code></Error>")
        else:
            super().forward()

    def answer(self, status, headers, body, cut=False):
        if self.command == "GET" and self.server.stalls:
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.server.stalls -= 1
            self.close_connection = True
            self.rfile.read(1)  # until the client gives up
        else:
            super().answer(status, headers, body, cut)

    do_GET = do_PUT = do_POST = do_DELETE = forward


@contextmanager
def other_server(endpoint: str, folder: Path) -> Iterator[ThreadingHTTPServer]:
    """Gives the server, with its `url` and `certificate`, the `requests` so far, and how many downloads it `stalls`."""
    certificate = folder / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", folder / "key.pem", "-out", certificate]
    subprocess.run(["openssl", "req", "-x509", "-nodes", *subject, *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, folder / "key.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Strict) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        vars(server).update(upstream=urlsplit(endpoint).netloc, faults=set(), met=[], requests=[], stalls=0)
        vars(server).update(url=f"https://127.0.0.1:{server.server_port}", certificate=certificate)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
