"""The `spanner-retry` command.

Each subcommand is one module, with an `add_to` that declares its arguments. `schema` and `check`
are here, the outbox and the test kit keep their own, and `__main__.py` lists them all.

A subcommand opens its database through `common.Databases`, so that Django's `manage.py` can offer
the same commands on an alias. It fails by raising `Refusal`, which is printed as one line.
"""
