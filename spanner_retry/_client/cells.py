"""The cells that a mutation will write. Names are in lower case, and values as on the wire."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._runtime.drivers import Driver
from .._state.inserts import COMMIT_TIMESTAMP
from .own_rows import query_strongly
from .sender import Sender

COMPARING = {"request_tag": "spanner_retry.cells"}  # The options of our read of the user's rows.
_PRIMARY_KEYS = (
    "SELECT table_schema, table_name, column_name, spanner_type "
    "FROM information_schema.index_columns WHERE index_type = 'PRIMARY_KEY' "
    "ORDER BY ordinal_position"
)
# A value of these types has one spelling, so two keys are the same if their texts are.
_PLAIN_TYPES = ("string", "int64", "character varying", "text", "bigint")

Key = tuple[Any, ...]


class KeyColumn(NamedTuple):
    name: str
    is_plain: bool


class Mutation:
    """One call of `txn.insert`, `update`, `insert_or_update`, `replace` or `delete`."""

    def __init__(self, message: Any) -> None:
        fields = type(message).pb(message)
        self.operation: str = fields.WhichOneof("operation")
        self._fields = getattr(fields, self.operation)
        self.table_as_given: str = getattr(self._fields, "table", "")  # A queue's `send` has none.
        self.table = self.table_as_given.lower()
        self.columns_as_given: list[str] = list(getattr(self._fields, "columns", ()))
        self.columns = [name.lower() for name in self.columns_as_given]

    def keys(self, key_columns: Sequence[KeyColumn]) -> list[Key]:
        """The keys of its rows, less those that Spanner has yet to choose."""
        if self.operation == "delete":
            return [tuple(key) for key in self._fields.key_set.keys]
        if not all(column.name in self.columns for column in key_columns):
            return []
        places = [self.columns.index(column.name) for column in key_columns]
        keys = [tuple(row[place] for place in places) for row in self._fields.values]
        return [key for key in keys if COMMIT_TIMESTAMP not in key]

    def key_set(self, keys: Sequence[Key]) -> Any:
        """Those rows, and any ranges that it deletes, as the client takes them."""
        from google.cloud.spanner_v1 import KeyRange, KeySet

        if self.operation != "delete":
            return KeySet(list(map(list, keys)))
        if self._fields.key_set.all_:
            return KeySet(all_=True)
        ranges = [
            KeyRange(**{field.name: list(end) for field, end in each.ListFields()})
            for each in self._fields.key_set.ranges
        ]
        return KeySet(list(map(list, keys)), ranges)


async def read(
    driver: Driver, txn: Any, table: str, columns: Sequence[str], keys: Any
) -> list[str]:
    """Those cells as the transaction sees them now, in a form that can be compared."""
    rows = txn.read(table, columns, keys, request_options=COMPARING)
    found = [row async for row in await rows] if driver.asynchronous else list(rows)
    return list(map(repr, found))


async def primary_keys(sender: Sender, session: str, until: float) -> dict[str, list[KeyColumn]]:
    """By table. A read-write transaction may not ask for these."""
    keys: dict[str, list[KeyColumn]] = {}
    for schema, table, column, kind in await query_strongly(sender, session, _PRIMARY_KEYS, until):
        name = table if schema in ("", "public") else f"{schema}.{table}"
        is_plain = str(kind).lower().startswith(_PLAIN_TYPES)
        keys.setdefault(name.lower(), []).append(KeyColumn(column.lower(), is_plain))
    return keys
