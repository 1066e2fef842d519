"""Trains under `record()` while JAX's private parts differ from those known, and prints what each trial holds."""

import json
import os
import sys
import types
from contextlib import ExitStack, contextmanager
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax import value_and_grad
from jax._src import pjit

from smdebug import modes
from tensortap.sdk import record

X = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2)
run_jitted = pjit._run_python_pjit


def loss_of(params):
    return ((X @ params["w"] - 1) ** 2).mean()


def by_vjp(function):
    def differentiate(params):
        loss, backward = jax.vjp(function, params)
        return loss, backward(1.0)[0]

    return differentiate


def train(differentiate):
    @jax.jit
    def step(params):
        loss, gradients = (differentiate or value_and_grad)(loss_of)(params)
        return {"w": params["w"] - 0.1 * gradients["w"]}, loss

    params = {"w": np.ones(2, "float32")}
    for _ in range(4):
        params, _ = step(params)
    return params["w"].tolist()


@contextmanager
def with_another_argument():
    patched = pjit._run_python_pjit
    with changed("_run_python_pjit", lambda *args: patched(*args, new=True)):
        yield


def attempt(name, before=(), during=(), differentiate=None):
    print(f"=== {name}", file=sys.stderr)
    with ExitStack() as undo:
        for change in before:
            undo.enter_context(change)
        run = undo.enter_context(record(name))
        for change in during:
            undo.enter_context(change)
        weights = train(differentiate)
    gaps = " ".join(gap.reason for gap in run.trial.gaps)
    return name, {"same": weights == plain, "steps": run.trial.step_count(modes.TRAIN), "gaps": gaps}


def changed(name, value):
    return mock.patch.object(pjit, name, value)


plain = train(None)
later = mock.patch.object(jax, "__version_info__", (9, 0, 0))
taking_more = changed("_run_python_pjit", lambda *args, new=False: run_jitted(*args))
found = [
    attempt("later", [later, changed("_pjit_call_impl", None)]),
    attempt("argument", [later, taking_more], [with_another_argument()]),
    attempt("result", [later, changed("_run_python_pjit", lambda *args: list(run_jitted(*args)))]),
    attempt("name", [later, mock.patch("tensortap.injector.jax.private.pjit", types.ModuleType("pjit"))]),
    attempt("vjp", differentiate=by_vjp),
]
print(json.dumps(dict(found)))
