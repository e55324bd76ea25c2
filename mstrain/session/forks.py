"""Refusing to compute in a forked child, where JAX would wait for ever on threads that only the parent has."""

import os
import sys

_threads_lost = False


def _note_fork() -> None:
    global _threads_lost
    # Looked up rather than imported: a child whose parent has not started JAX starts its own, and works.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _threads_lost = bool(bridge and bridge._backends)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def jax_is_usable() -> bool:
    return not _threads_lost


def require_usable_jax() -> None:
    if _threads_lost:
        raise RuntimeError(
            "This process was forked from one that had started JAX, whose threads a fork does not copy, so no model "
            "can run in it. Start it with multiprocessing.get_context('spawn'), to which a Model can be passed, "
            "or fork before the first model is loaded."
        )
