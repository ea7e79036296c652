"""Every decision, with no I/O."""
