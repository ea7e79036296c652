"""Running a call through one of Django's connections."""

import functools
from typing import Any

from django.db import connections

from ..._client.dbapi import AttemptConnection, has_begun
from ..._core.context import AttemptContext
from ..._core.options import Options
from ..._core.participant import Run
from ..._runtime.fork import clear_after_fork
from ...errors import TransactionUsageError
from ..binding import Binding
from . import test_case
from .atomic_block import AtomicBlock

# By alias: the settings that a connection was made with, and that connection.
_models: dict[str, tuple[object, Any]] = clear_after_fork({})


def bind(source: Any) -> Binding:
    wrapper = connections[source.alias]  # This thread's, which is the one that the models use.
    if wrapper.vendor != "spanner":
        raise TransactionUsageError(
            f"The Django database {wrapper.alias!r} is {wrapper.display_name}, not Spanner. Name "
            "the one whose ENGINE is django_spanner, with connections[alias] or using=."
        )
    settings = wrapper.get_connection_params(), wrapper.instance._client
    if (known := _models.get(wrapper.alias)) is None or known[0] != settings:
        known = _models[wrapper.alias] = settings, wrapper.get_new_connection(dict(settings[0]))
    return _Binding(known[1], wrapper)


def _without_writing(run: Run, wrapper: Any) -> Any:
    with wrapper.connection.refusing_writes():
        return run(wrapper)


class _Binding(Binding):
    def __init__(self, model: Any, wrapper: Any) -> None:
        super().__init__(model)
        self._wrapper = wrapper
        self._block_class = AtomicBlock

    def check(self) -> None:
        wrapper = self._wrapper
        is_manual = wrapper.connection is not None and not wrapper.autocommit
        is_open = wrapper.in_atomic_block or (
            is_manual and (wrapper.settings_dict["AUTOCOMMIT"] or has_begun(wrapper.connection))
        )
        if is_open and not isinstance(wrapper.connection, AttemptConnection):
            raise TransactionUsageError(
                "This call is inside an open Django transaction, which it could not run again. "
                "Nothing was sent. Replace the enclosing transaction.atomic with "
                "spanner_retry.django.atomic. If ATOMIC_REQUESTS opened it, add "
                '"spanner_retry.django.AtomicRequestsMiddleware" to MIDDLEWARE.'
            )

    def start_call(self, options: Options) -> tuple[Any, Options]:
        if (stand_in := test_case.database_of_the_test(self._wrapper, self.database)) is None:
            return super().start_call(options)
        self._block_class = test_case.BlockInATest
        return stand_in, test_case.with_one_attempt(options)

    def _run(self, run: Run, context: AttemptContext) -> Any:
        wrapper = self._wrapper
        if context.function and context.function.is_read_only:
            run = functools.partial(_without_writing, run)
        if isinstance(wrapper.connection, AttemptConnection):  # A function that joins.
            return run(wrapper)
        block = context.participants.find(AtomicBlock, wrapper)
        if block is None or not block.is_open:
            block = self._block_class(wrapper, self._connect(context), context)
            context.participants.replace(block, wrapper)
        try:
            block.enter()
            result = run(wrapper)
            block.check_complete()
            return result
        finally:
            block.leave()
            block.end_if_on_another_thread()
