"""Committing exactly once: idempotency keys, and settling a Commit that got no answer."""
