"""What this package needs of Python itself. Nothing here knows about Spanner."""
