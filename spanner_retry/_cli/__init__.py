"""The `spanner-retry` command.

Each subcommand is one file, with an `add_to` that declares its arguments. It opens its database
through `Databases`, so that Django's `manage.py` can offer the same commands on an alias.
"""
