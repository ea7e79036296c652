"""Buffering rows several times as fast as the client does, with the same bytes as the result.

The client builds a mutation through proto-plus, which copies each cell several times. We fill the
plain protobuf message. Only `str` and `int` are encoded here. Whatever is unusual or fails is left
to the client's own method, so the errors are the client's too.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..runtime.interruptions import raise_if_interruption

_WITH_ROWS = "insert", "update", "insert_or_update", "replace"
_SEQUENCES = list, tuple  # Anything else might not survive being read a second time.


def buffer(txn: Any, name: str, method: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Do what the transaction's method of that name would. A patched method is always called."""
    is_the_clients = getattr(method, "__module__", "").startswith("google.cloud.spanner_v1.")
    mutation = None
    if name in _WITH_ROWS and is_the_clients and not hasattr(method, "__wrapped__"):
        try:
            mutation = _build(name, *args, **kwargs)
        except Exception as error:
            raise_if_interruption(error)
    if mutation is None:
        method(*args, **kwargs)
    else:
        txn._mutations.append(mutation)


def _build(name: str, /, table: str, columns: Sequence[str], values: Sequence[Any]) -> Any:
    """Build a mutation that writes rows, or return `None` if the arguments are unusual."""
    from google.cloud.spanner_v1 import Mutation, _helpers

    if type(table) is not str or type(columns) not in _SEQUENCES or type(values) not in _SEQUENCES:
        return None
    message = Mutation.pb()()
    write = getattr(message, name)
    write.table = table
    write.columns.extend(columns)
    for row in values:
        if type(row) not in _SEQUENCES:
            return None
        cells = write.values.add().values
        for value in row:
            if type(value) in (str, int):
                cells.add().string_value = str(value)
            else:
                cells.append(_helpers._make_value_pb(value))
    return Mutation.wrap(message)
