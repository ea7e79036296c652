"""The tables for settled commits, idempotency keys and durable hooks. No call creates them."""

from typing import Literal

from ._rules.tables import COMMITS, FLOORS, KEYS, MARKER_DAYS, OUTBOX, OUTBOX_INDEX
from ._runtime import checks

__all__ = ["ddl"]

_INDEX = f"""CREATE INDEX IF NOT EXISTS {OUTBOX_INDEX}
  ON {OUTBOX} (lane, shard, due_at, written_at, id)"""
_STORED = "(format_version, name, arguments_size, wait_ms, deliveries, holder)"
_DDL = {
    "googlesql": (
        f"""CREATE TABLE IF NOT EXISTS {COMMITS} (
  id STRING(32) NOT NULL,
  format_version INT64 NOT NULL,
  kind STRING(16) NOT NULL,
  written_at TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp = true)
) PRIMARY KEY (id),
  ROW DELETION POLICY (OLDER_THAN(written_at, INTERVAL {MARKER_DAYS} DAY))""",
        f"""CREATE TABLE IF NOT EXISTS {KEYS} (
  key_hash STRING(64) NOT NULL,
  format_version INT64 NOT NULL,
  fingerprint STRING(64) NOT NULL,
  result STRING(MAX) NOT NULL,
  expires_at TIMESTAMP NOT NULL,
  written_at TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp = true)
) PRIMARY KEY (key_hash),
  ROW DELETION POLICY (OLDER_THAN(expires_at, INTERVAL 0 DAY))""",
        f"""CREATE TABLE IF NOT EXISTS {OUTBOX} (
  id STRING(32) NOT NULL,
  format_version INT64 NOT NULL,
  name STRING(128) NOT NULL,
  arguments STRING(MAX) NOT NULL,
  arguments_size INT64 NOT NULL,
  traceparent STRING(MAX),
  created_at TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp = true),
  shard INT64 NOT NULL,
  lane INT64 NOT NULL,
  written_at TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp = true),
  wait_ms INT64 NOT NULL,
  due_at TIMESTAMP,
  deliveries INT64 NOT NULL,
  holder STRING(64),
  last_error STRING(MAX)
) PRIMARY KEY (id)""",
        f"{_INDEX}\n  STORING {_STORED}",
        f"""CREATE TABLE IF NOT EXISTS {FLOORS} (
  id STRING(32) NOT NULL,
  format_version INT64 NOT NULL,
  empty_until TIMESTAMP NOT NULL
) PRIMARY KEY (id),
  ROW DELETION POLICY (OLDER_THAN(empty_until, INTERVAL 30 DAY))""",
    ),
    "postgresql": (
        f"""CREATE TABLE IF NOT EXISTS {COMMITS} (
  id varchar(32) NOT NULL PRIMARY KEY,
  format_version bigint NOT NULL,
  kind varchar(16) NOT NULL,
  written_at spanner.commit_timestamp NOT NULL
) TTL INTERVAL '{MARKER_DAYS} days' ON written_at""",
        f"""CREATE TABLE IF NOT EXISTS {KEYS} (
  key_hash varchar(64) NOT NULL PRIMARY KEY,
  format_version bigint NOT NULL,
  fingerprint varchar(64) NOT NULL,
  result text NOT NULL,
  expires_at timestamptz NOT NULL,
  written_at spanner.commit_timestamp NOT NULL
) TTL INTERVAL '0 days' ON expires_at""",
        f"""CREATE TABLE IF NOT EXISTS {OUTBOX} (
  id varchar(32) NOT NULL PRIMARY KEY,
  format_version bigint NOT NULL,
  name varchar(128) NOT NULL,
  arguments text NOT NULL,
  arguments_size bigint NOT NULL,
  traceparent text,
  created_at spanner.commit_timestamp NOT NULL,
  shard bigint NOT NULL,
  lane bigint NOT NULL,
  written_at spanner.commit_timestamp NOT NULL,
  wait_ms bigint NOT NULL,
  due_at timestamptz,
  deliveries bigint NOT NULL,
  holder varchar(64),
  last_error text
)""",
        f"{_INDEX}\n  INCLUDE {_STORED}",
        f"""CREATE TABLE IF NOT EXISTS {FLOORS} (
  id varchar(32) NOT NULL PRIMARY KEY,
  format_version bigint NOT NULL,
  empty_until timestamptz NOT NULL
) TTL INTERVAL '30 days' ON empty_until""",
    ),
}


def ddl(dialect: Literal["googlesql", "postgresql"] = "googlesql") -> list[str]:
    """The statements that create the tables, for `update_ddl`. They are safe to apply twice."""
    name = dialect.strip().lower() if isinstance(dialect, str) else dialect
    checks.choice("dialect", name, *_DDL)
    return list(_DDL[name])
