"""What the guard watches in Django. Importing this module adds that to the guard's patches."""

import itertools
from collections.abc import Sequence
from typing import Any

from .._core.guard.stack import Frame, backend_finders
from .._core.guard.targets import Target, add, always, guarding
from .._core.guard.watch import Effect
from .._core.runtime.callables import printable
from .._core.runtime.patches import Patch, Setup
from .._core.state import sql as statements
from ._cache import guard_every_backend
from ._mail import after_the_commit


def _cursor(cursor: Any, /, sql: Any = None, *_: Any, **__: Any) -> Effect | None:
    """Return the side effect of a statement, if it writes to a database other than Spanner."""
    database = cursor.db
    if database.vendor == "spanner" or not statements.is_dml(sql):  # Spanner has its own check.
        return None
    return Effect(f"a write to the Django database {printable(database.alias)}")


def _storage_behind(frames: Sequence[Frame], users_position: int) -> str | None:
    """Name the storage backend that caused an effect, which the user may choose to allow."""
    files = "django.core.files.storage.base", "django.db.models.fields.files"
    for inner, outer in itertools.pairwise(frames):
        if outer.is_in(files) and not inner.is_in(files):
            return inner.module
    called = frames[users_position - 1]
    return called.module if called.is_in(["django.core.files.storage"]) else None


_MAIL, _STORAGE = always("sending an email"), always("changing a stored file")
_CURSOR: Target = "django.db.backends.utils", "CursorWrapper", "execute executemany", _cursor
# These backends use no socket and no file, so we would be silent in tests and speak up on a deploy.
_MAILERS: list[Target] = [
    (f"django.core.mail.backends.{name}", "EmailBackend", "send_messages", _MAIL)
    for name in ("locmem", "console")
]
_OTHERS: list[Target] = [
    ("django.core.files.storage.memory", "InMemoryStorage", "_save delete", _STORAGE),
    ("django.tasks.base", "Task", "enqueue aenqueue", always("enqueueing a Django task")),
]

backend_finders.append(_storage_behind)
add(
    # Django imports a backend only on its first use, which is too late to wrap it.
    guarding(_CURSOR, on_top=False, import_with="django.db"),
    *[guarding(each, on_top=True, import_with="django.core.mail") for each in _MAILERS],
    *[guarding(each, on_top=True) for each in _OTHERS],
    Patch("django.core.mail.message", "EmailMessage", "send", after_the_commit),
    Setup("django.core.cache", guard_every_backend),
)
