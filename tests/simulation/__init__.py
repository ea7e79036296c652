"""Our real engine and relay, in several processes, on the model of Spanner."""
