"""Django's `EmailMessage.send`, and so `send_mail`, waits for the commit like a hook.

Reusable apps send their mail in the middle of a view, where their users cannot move it.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from .._rules.attempt import Stage
from .watch import watched

# These backends store the mail in the user's database, where it already shares the commit.
_QUEUES = ("mailer.", "post_office.", "django_yubin.")


def after_the_commit(send: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(send)
    def send_or_queue(message: Any, /, *args: Any, **kwargs: Any) -> int:
        watch = watched.get()
        if watch is None or watch.attempt.stage is not Stage.CALLBACK or watch.attempt.is_read_only:
            return send(message, *args, **kwargs)
        # A log handler's mail about an error must go out even if nothing commits.
        if watch.stack().is_plumbing() or _backend_of(message).startswith(_QUEUES):
            return send(message, *args, **kwargs)
        if not message.recipients():
            return 0
        message.message()  # Raises for a bad header now, where a view expects it.
        watch.attempt.queue_hook(functools.partial(send, _as_it_is_now(message), *args, **kwargs))
        return 1

    return send_or_queue


def _backend_of(message: Any) -> str:
    from django.conf import settings

    connection = getattr(message, "connection", None)
    return str(type(connection).__module__ if connection else settings.EMAIL_BACKEND)


def _as_it_is_now(message: Any) -> Any:
    """Copy a message, which its sender may go on to change and to send to someone else."""
    other = copy.copy(message)
    for name, value in vars(message).items():
        if isinstance(value, list | dict):
            setattr(other, name, copy.copy(value))
    return other
