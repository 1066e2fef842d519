from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import pytest

from tensortap.sdk import JobFailed, PyTorch
from tests.support.cli import write_script
from tests.support.images import containers_of
from tests.support.jobs import SECRET


@pytest.fixture
def estimator_for(workspace: Path, image_or_none: str | None) -> Iterator[Callable[..., PyTorch]]:
    """Makes an estimator for a script's code, on each back end. No container may outlive its job."""
    made: list[PyTorch] = []

    def make(code: str | None, entry_point: str = "train.py", **options: Any) -> PyTorch:
        if code is not None:
            write_script(Path(options.get("source_dir", "."), entry_point), code)
        instance_type = "local" if image_or_none else "process"
        made.append(PyTorch(entry_point, instance_type=instance_type, image_uri=image_or_none, **options))
        return made[-1]

    yield make
    for job in (job for estimator in made for job in estimator.jobs):
        job.stop()
        with suppress(JobFailed):
            job.wait(logs=False, timeout=150)
        assert not (image_or_none and containers_of(job.name))


@pytest.fixture
def webhook():
    """A URL, and the list of what is posted to it."""
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{SECRET}", posts
        server.shutdown()
