"""Django's `EmailMessage.send`, and so `send_mail`, waits for the commit like a hook.

Reusable apps send their mail in the middle of a view, where their users cannot move it. A view that
declines a request may mean its mail too, as when it reports an intruder and raises a 403.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from .._core.guard.watch import Watch, watched
from .._core.runtime.callables import class_names
from .._core.runtime.wrappers import around
from .._core.state.attempt import Attempt, Stage
from .._core.state.commit_state import CommitState

_DECLINES = {"django.Http404", "django.PermissionDenied", "django.BadRequest"}
_DECLINES |= {"django.SuspiciousOperation", "django.MultiPartParserError"}
# These backends store the mail in the user's database, where it already shares the commit.
_QUEUES = ("mailer.", "post_office.", "django_yubin.")


@around
def after_the_commit(send: Callable[..., int], message: Any, /, *args: Any, **kwargs: Any) -> int:
    """Wrap `EmailMessage.send`, so that in a callback it queues a copy as a hook."""
    watch = watched.get()
    if watch is None or watch.attempt.stage is not Stage.CALLBACK or watch.attempt.is_read_only:
        return send(message, *args, **kwargs)
    # A log handler's mail about an error must go out even if nothing commits.
    if watch.stack().is_plumbing() or _backend_of(message).startswith(_QUEUES):
        return send(message, *args, **kwargs)
    if not message.recipients():
        return 0
    message.message()  # Raises for a bad header now, where a view expects it.
    hook = functools.partial(send, _as_it_is_now(message), *args, **kwargs)
    watch.attempt.queue_hook(hook)
    watch.let_through.held_back[hook] = functools.partial(_send_or_report, hook, watch)
    return 1


def _send_or_report(send: Callable[[], int], watch: Watch) -> None:
    """Send the mail of a call that ended in a 4xx, or else log the mail if nothing committed."""
    if watch.attempt.was_declined and _ended_in_a_4xx(watch.attempt):
        send()
    elif watch.attempt.commit_state is not CommitState.COMMITTED:
        message = "an email was dropped, since transaction %(transaction)s may not have committed"
        watch.telemetry.warn(message)


def _ended_in_a_4xx(attempt: Attempt) -> bool:
    """Tell whether an attempt ended with an exception that Django or DRF answers with a 4xx."""
    ending: Any = attempt.result if attempt.error is None else attempt.error
    names = class_names(type(ending))
    # A whole view of Django REST Framework's returns the response that it made of its exception.
    is_handled = "rest_framework.Response" in names and ending.exception
    if is_handled or "rest_framework.APIException" in names:
        return ending.status_code in range(400, 500)
    return means_a_4xx(ending)


def means_a_4xx(error: object) -> bool:
    """Tell whether a value is one of the exceptions that Django answers with a 4xx."""
    return not _DECLINES.isdisjoint(class_names(type(error)))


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
