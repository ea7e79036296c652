"""Durable hooks: what the call that queues a message and the relay both need."""
