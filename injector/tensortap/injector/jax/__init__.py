"""The adapter for JAX, with or without optax and Flax.

The script's compiled step is left as it is. `marks` notes, while a step is traced, which variables of its jaxpr are the
parameters, the loss and the gradients. `program` finds those among the step's arguments and results, `calls` sees each
call, and `training` records it. What a step does not return comes from a second compilation of a part of its jaxpr.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack

from tensortap.injector.session import Session


def attach(session: Session) -> ExitStack:
    """TensorFlow and other libraries import JAX too, so an old one matters only if nothing else is recorded."""
    if sys.modules["jax"].__version_info__ < (0, 7, 2):
        session.idle_reason = session.idle_reason or "This JAX is too old to record. Upgrade to jax 0.7.2 or later."
        return ExitStack()
    from tensortap.injector.jax.calls import Calls

    with ExitStack() as undo:
        Calls(session, undo)
        return undo.pop_all()


def attach_optax(session: Session) -> ExitStack:
    with ExitStack() as undo:
        if marks := sys.modules.get("tensortap.injector.jax.marks"):
            marks.patch_optax(undo)
        return undo.pop_all()
