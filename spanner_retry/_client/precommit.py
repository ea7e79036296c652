"""On a multiplexed session, a Commit must carry the newest token that its transaction was given.

The client misses those of a stream that it did not read to the end, and of a batch of DML.
"""

from typing import Any


class PrecommitToken:
    def __init__(self) -> None:
        self.was_due = False  # Whether there has been a reply of a kind that carries one.
        self._seen: list[Any] = []

    def offer(self, reply: Any, *, was_due: bool = False) -> None:
        self.was_due |= was_due
        if reply.HasField("precommit_token"):
            token = type(reply.precommit_token)()
            token.CopyFrom(reply.precommit_token)  # A part would keep the whole reply alive.
            self._seen.append(token)

    def put_on(self, commit_request: Any) -> None:
        fields = type(commit_request).pb(commit_request)
        for token in self._seen:
            if (
                not fields.HasField("precommit_token")
                or token.seq_num > fields.precommit_token.seq_num
            ):
                fields.precommit_token.CopyFrom(token)
