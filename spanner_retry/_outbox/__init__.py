"""Durable hooks: storing a message with its commit, and delivering it at least once."""
