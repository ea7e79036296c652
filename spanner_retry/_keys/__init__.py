"""Idempotency keys: running a function at most once for each, and keeping its result."""
