"""The `spanner-retry` command."""
