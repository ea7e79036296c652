"""`@atomic`, in place of Django's `@transaction.atomic`. This package is also a Django app."""

from ._atomic import atomic
from ._idempotent import idempotent
from ._middleware import AtomicRequestsMiddleware

__all__ = ["AtomicRequestsMiddleware", "atomic", "idempotent"]
