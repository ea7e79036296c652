"""Durable hooks: side effects that are stored with their commit, and so survive a crash."""

from ._api.relay import Relay
from ._outbox.current import current_delivery
from ._outbox.registry import durable

__all__ = ["Relay", "current_delivery", "durable"]
