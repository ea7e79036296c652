"""The keywords that belong to the call, and not to its callback."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Set
from typing import Any

from .. import _client
from .._runtime import checks
from ..errors import TransactionUsageError
from ..policy import RetryPolicy

_DEFAULT_POLICY = RetryPolicy()
RESERVED = _client.OPTIONS | {"contention_key", "default_retry_delay", "policy", "timeout_secs"}


@dataclasses.dataclass(frozen=True)
class Options:
    policy: RetryPolicy
    default_retry_delay: float
    keys: frozenset[Hashable]
    for_the_client: dict[str, Any]


def parse(options: Mapping[str, Any]) -> Options:
    if not options:
        return _DEFAULTS
    if (policy := options.get("policy")) is None:
        policy = _DEFAULT_POLICY
    checks.instance("policy", policy, RetryPolicy)
    if (timeout := options.get("timeout_secs")) is not None:
        if deadline := checks.seconds("timeout_secs", timeout, allow_zero=True):
            policy = dataclasses.replace(policy, deadline=deadline)
        else:
            policy = dataclasses.replace(policy, max_attempts=1)
    if (tag := options.get("transaction_tag")) is not None:
        checks.instance("transaction_tag", tag, str)
    delay = options.get("default_retry_delay")
    return Options(
        policy,
        0.0 if delay is None else checks.seconds("default_retry_delay", delay, allow_zero=True),
        contention_keys(options.get("contention_key")),
        {name: options[name] for name in _client.OPTIONS & options.keys()},
    )


def contention_keys(key: object) -> frozenset[Hashable]:
    if key is None:
        return frozenset()
    if callable(key):
        raise TransactionUsageError(
            "contention_key can be a function only on @transactional. Pass the key itself."
        )
    if isinstance(key, Iterator):  # Hashable, but equal to nothing else.
        raise TransactionUsageError("contention_key cannot be an iterator. Pass set(keys).")
    try:
        return frozenset(key if isinstance(key, Set) else [key])
    except TypeError:
        raise TransactionUsageError(
            f"contention_key must be hashable, and this {type(key).__name__} is not. "
            "Pass a tuple for one key of several parts, or a set for several keys."
        ) from None


_DEFAULTS = Options(_DEFAULT_POLICY, 0.0, frozenset(), {})
