"""One interface to every ORM, so that what they share is tested once."""

from spanner_retry import current_attempt

from ..harness import Bank, as_plain_function


class OrmBank(Bank):
    def __init__(self, source, direct, faults):
        super().__init__(source, direct, faults, None)

    def transfer(self, handle):
        """A query, an update and an executemany()."""
        if current_attempt():
            self.note()
        self.debit(handle)
        self.credit(handle)
        return "moved"


class AsTheClient(Bank):
    """Runs callbacks that were written for the client's transaction, as SQL through an ORM."""

    def __init__(self, orm):
        super().__init__(orm.database, orm.direct, orm.faults, None)
        self._orm = orm

    def call(self, callback, /, *args, **kwargs):
        def translated(handle, *args):
            result = callback(_Transaction(lambda sql: self._orm.execute(handle, sql)), *args)
            return as_plain_function(lambda: result)() if hasattr(result, "send") else result

        return super().call(translated, *args, **kwargs)


class _Transaction:
    def __init__(self, execute):
        self.execute_sql = self.execute_update = execute

    def insert(self, table, columns, rows):
        values = ", ".join(map(repr, rows[0]))
        self.execute_sql(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({values})")

    def update(self, table, columns, rows):
        [[key, value]] = rows
        self.execute_sql(f"UPDATE {table} SET {columns[1]} = {value} WHERE Id = {key!r}")
