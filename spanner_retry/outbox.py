"""Durable hooks: side effects that are stored with their commit, and so survive a crash."""

from ._outbox import inline as _inline  # noqa: F401  Now, and not in the middle of a callback.
from ._outbox.current import current_delivery
from ._outbox.registry import durable
from ._relay.relay import Relay

__all__ = ["Relay", "current_delivery", "durable"]
