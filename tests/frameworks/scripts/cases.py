"""Runs a script's cases one after another, each with a trial of its own, since importing a framework takes seconds.

    python SCRIPT [CASE...]

A case prints what must be the same with and without tensortap. When run without it, `CASE.npz` gets what `expect` was
told. With it, each case gets a new session, as a new process would: only the frameworks stay imported.
"""

import hashlib
import json
import os
import sys
import traceback

import numpy as np

WATCHED = "TENSORTAP_CONFIG" in os.environ
EVERYTHING = {
    "HookParameters": {"save_all": True, "save_interval": 1},
    "CollectionConfigurations": [{"CollectionName": "optimizer_variables"}],
}
HEALTH = {}
_cases, _expected = {}, {}


def case(name, function, config=EVERYTHING, **options):
    _cases[name] = lambda: function(**options), config


def expect(name, step, value, mode="TRAIN"):
    _expected[f"{mode} {step} {name}"] = np.array(value, np.float64)


def digest(arrays):
    return hashlib.sha256(b"".join(np.ascontiguousarray(array).tobytes() for array in arrays)).hexdigest()


def _new_session(name, config):
    from tensortap.injector import session, startup
    from tensortap.injector.origin import Origin

    with open(os.environ["TENSORTAP_CONFIG"], "w") as file:
        json.dump({"LocalPath": name, **config}, file)
    origin = Origin.of_this_process()
    session.finish(origin, False)
    session._session = None
    for framework, adapter in startup.ADAPTERS.items():
        if framework in sys.modules:
            session.attach(origin, framework, adapter)


def main():
    for name in sys.argv[1:] or _cases:
        function, config = _cases[name]
        if WATCHED:
            _new_session(name, config)
        for stream in (sys.stdout, sys.stderr):
            print(f"=== {name}", file=stream, flush=True)
        _expected.clear()
        try:
            function()
        except Exception:
            traceback.print_exc()
        else:
            print("done", flush=True)
        if not WATCHED:
            np.savez(f"{name}.npz", **_expected)
