"""One call: its deadline, its session, its attempts and its hooks. Features join it from above."""
