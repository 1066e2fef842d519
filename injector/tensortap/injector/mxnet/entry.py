"""The patches through which the adapter hears from MXNet."""

from __future__ import annotations

import functools
from contextlib import ExitStack

import mxnet as mx
from mxnet import gluon

from tensortap.injector.host.scope import Scope
from tensortap.injector.mxnet.backend import MXNetBackend
from tensortap.injector.mxnet.blocks import Blocks
from tensortap.injector.mxnet.training import Training
from tensortap.injector.patches import patch
from tensortap.injector.session import Session


def attach(session: Session) -> ExitStack:
    with ExitStack() as undo:
        scope, backend = Scope.of(session, undo), MXNetBackend()
        blocks = Blocks(scope, backend)
        training = Training(scope, backend, blocks)
        patch(undo, gluon.Block, "__call__", blocks.call)
        patch(undo, gluon.HybridBlock, "_get_graph", blocks.get_graph)
        patch(undo, mx.nd.NDArray, "backward", training.backward)
        patch(undo, mx.autograd, "backward", training.backward)
        for owner, name in (
            (gluon.Parameter, "grad"),
            (gluon.Parameter, "zero_grad"),
            (gluon.ParameterDict, "zero_grad"),
        ):
            patch(undo, owner, name, training.catching_up)
        session.before_flush.append(lambda closing: training.catch_up())
        patch(undo, gluon.Trainer, "step", functools.partial(training.update, False))
        patch(undo, gluon.Trainer, "update", functools.partial(training.update, True))
        return undo.pop_all()
