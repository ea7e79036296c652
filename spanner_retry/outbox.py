"""Durable hooks: side effects that are stored with their commit, and so survive a crash."""

from ._api.relay import Relay
from ._outbox.messages import current_delivery
from ._outbox.registry import durable
from .errors import GiveUp, RetryLater

__all__ = ["GiveUp", "Relay", "RetryLater", "current_delivery", "durable"]
