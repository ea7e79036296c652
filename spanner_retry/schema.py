"""The tables that settled commits and idempotency keys need. The library never creates them."""

from typing import Literal

from ._rules.tables import COMMITS, KEYS, MARKER_DAYS
from ._runtime import checks

__all__ = ["ddl"]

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
    ),
}


def ddl(dialect: Literal["googlesql", "postgresql"] = "googlesql") -> list[str]:
    """The statements that create the tables, for `update_ddl`. They are safe to apply twice."""
    name = dialect.strip().lower() if isinstance(dialect, str) else dialect
    checks.choice("dialect", name, *_DDL)
    return list(_DDL[name])
