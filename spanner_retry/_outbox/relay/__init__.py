"""The relay, which delivers the messages that their calls did not."""
