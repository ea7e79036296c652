"""Putting the guard in place: before a guarded callback, and never at import."""

from .._runtime.patches import Installer, Patch, Setup
from . import django_cache, django_mail
from .targets import ENTRY_POINTS, IMPORT_WITH, TARGETS, Target, listen_to_sqlalchemy
from .wrappers import WrappedBuiltin, wrap_function


def _guarding(target: Target, *, on_top: bool) -> Patch:
    module, class_name, names, describe = target
    wrapper = wrap_function if class_name else WrappedBuiltin
    return Patch(
        module,
        class_name,
        names,
        lambda fn: wrapper(fn, describe, module),
        on_top,
        IMPORT_WITH.get(module, ""),
    )


_installer = Installer(
    [
        *(_guarding(target, on_top=False) for target in TARGETS),
        *(_guarding(target, on_top=True) for target in ENTRY_POINTS),
        Patch("django.core.mail.message", "EmailMessage", "send", django_mail.after_the_commit),
    ],
    [
        Setup("django.core.cache", django_cache.guard_every_backend),
        Setup("sqlalchemy.engine", listen_to_sqlalchemy),
    ],
)
install = _installer.install
