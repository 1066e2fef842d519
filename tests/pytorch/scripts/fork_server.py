"""Runs scripts in forks of one process that has imported PyTorch, which saves seconds on each.

A request is a line of JSON; the answer is the exit code. The child runs the installed tensortap.pth as start-up would.
"""

import gc
import json
import os
import runpy
import site
import sys

import torch
import torch._dynamo  # noqa: F401  (every optimizer imports it)


def serve():
    for line in sys.stdin:
        request = json.loads(line)
        if (pid := os.fork()) == 0:
            return request
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


gc.freeze()  # so that a child's collections, and its exit, do not copy every page
request = serve()
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
for descriptor, path in ((1, request["stdout"]), (2, request["stderr"])):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
os.chdir(request["cwd"])
os.environ.update(request["env"])
sys.argv = request["argv"]
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
for folder in site.getsitepackages():
    site.addpackage(folder, "tensortap.pth", None)
runpy.run_path(sys.argv[0], run_name="__main__")
