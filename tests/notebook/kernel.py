"""A real IPython kernel, which runs cells and gives back what they showed."""

import json
import sys
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass, field

from jupyter_client import KernelManager

from tests.pytorch.running import environment


@dataclass
class Output:
    displays: list = field(default_factory=list)
    stdout: str = ""
    stderr: str = ""
    error: str = ""

    @property
    def texts(self):
        return [display["text/plain"] for display in self.displays]


class Kernel:
    def __init__(self, client):
        self._client = client

    def run(self, cell, error=""):
        output = Output()

        def take(message):
            kind, content = message["msg_type"], message["content"]
            if kind in ("display_data", "execute_result"):
                output.displays.append(content["data"])
            elif kind == "stream":
                setattr(output, content["name"], getattr(output, content["name"]) + content["text"])
            elif kind == "error":
                output.error = content["ename"]
                output.stderr += "\n".join(content["traceback"])

        self._client.execute_interactive(textwrap.dedent(cell).strip(), output_hook=take, timeout=300)
        assert output.error == error, output.stderr
        return output

    def value(self, expression):
        return json.loads(self.run(f"import json; print(json.dumps({expression}))").stdout)


@contextmanager
def started_kernel(folder):
    manager = KernelManager(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "kernel.json"))
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.start_kernel(cwd=str(folder), env={**environment(), "IPYTHONDIR": str(folder / "ipython")})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=300)
        yield Kernel(client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
