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
from unittest import mock

import numpy as np

WATCHED = "TENSORTAP_CONFIG" in os.environ
EVERYTHING = {
    "HookParameters": {"save_all": True, "save_interval": 1},
    "CollectionConfigurations": [{"CollectionName": "optimizer_variables"}, {"CollectionName": "labels"}],
}
HEALTH = {}
_cases, _expected = {}, {}


def case(name, function, config=EVERYTHING, **options):
    _cases[name] = lambda: function(**options), config


def case_on_a_device(function, is_on_host, **options):
    """Statistics are computed by the framework, as they are for an accelerator."""

    def run():
        from tensortap.injector.graph.summaries import Summary

        with (
            mock.patch(f"tensortap.injector.{is_on_host}", return_value=False),
            mock.patch("tensortap.injector.graph.summaries._LEAST_ELEMENTS", 1),
            mock.patch.object(Summary, "fields", autospec=True, side_effect=Summary.fields) as fields,
        ):
            function(**options)
        assert fields.call_count > 30

    config = {"HookParameters": {"save_all": True, "save_interval": 1, "reductions": "std,max,update_ratio"}}
    case("device", run if WATCHED else lambda: function(**options), config)


def expect(name, step, value, mode="TRAIN"):
    _expected[f"{mode} {step} {name}"] = np.array(value, np.float64)


def digest(arrays):
    return hashlib.sha256(b"".join(np.ascontiguousarray(array).tobytes() for array in arrays)).hexdigest()


def _new_session(name, config):
    from tensortap.core import environment
    from tensortap.injector import session, startup
    from tensortap.injector.origin import Origin

    with open(os.environ["TENSORTAP_CONFIG"], "w") as file:
        json.dump({"LocalPath": name, **config}, file)
    os.environ.pop(environment.ORIGIN, None)
    origin = Origin.of_this_process()
    session.finish(origin, False)
    session._session = None
    for framework, adapter in startup.ADAPTERS.items():
        if framework in sys.modules:
            session.attach(origin, framework, adapter)
    for library in ("keras", "tf_keras"):
        if library in sys.modules:
            session.follow(origin, library, startup.LIBRARIES[library])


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
