"""`@atomic` and `@idempotent`, in place of Django's `@transaction.atomic`. This is also an app.

    _atomic.py      `@atomic`, and the middleware that applies it for `ATOMIC_REQUESTS`
    _binding.py     runs each attempt as an outermost atomic block of a connection
    _notes.py       copies requests, forms and instances, so that a rerun finds them as they were
    _idempotent.py  `@idempotent`, for which `_bodies.py` describes a request's body
    _guard.py       the guard's patches, with `_cache.py` and `_mail.py`, which wait for the commit
    apps.py         creates our tables on `migrate`, and `models.py` lets `flush` empty them

Any call in a process that has imported Django loads `_guard.py`, and so this file. The public names
are therefore imported only when they are first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["AtomicRequestsMiddleware", "atomic", "idempotent"]

if TYPE_CHECKING:
    from ._atomic import AtomicRequestsMiddleware, atomic
    from ._idempotent import idempotent
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "._idempotent" if name == "idempotent" else "._atomic"
        return getattr(import_module(module, __name__), name)
