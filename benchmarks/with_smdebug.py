"""Runs a workload under the real smdebug, which needs a change to the script: `with_smdebug.py WORKLOAD`."""

import sys

import workloads

from smdebug.pytorch import Hook


def attach(model, criterion):
    hook = Hook.create_from_json_file()
    hook.register_module(model)
    hook.register_loss(criterion)


workloads.main(*sys.argv[1:], attach=attach)
