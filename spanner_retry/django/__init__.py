"""`@atomic`, in place of Django's `@transaction.atomic`. This package is also a Django app."""

from ._atomic import AtomicRequestsMiddleware, atomic
from ._idempotent import idempotent

__all__ = ["AtomicRequestsMiddleware", "atomic", "idempotent"]
