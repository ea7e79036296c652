"""One call: admission, queue, session, attempts and hooks."""
