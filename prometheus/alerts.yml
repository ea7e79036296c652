# Alerts for spanner-retry. docs/reference/runbook.md says what to do about each.
#
# A counter has no series until its first event, and increase() cannot see a series appear. So each
# ":recent" rule subtracts a counter's earlier value, and takes the whole of it if there is no
# earlier value or it has been reset. last_over_time() keeps the events of a process that has died,
# and bridges a missed scrape.
groups:
  - name: spanner-retry
    rules:
      - record: spanner_retry:commit_unknown:recent
        expr: >
          last_over_time(spanner_retry_commit_unknown_total[15m])
            - last_over_time(spanner_retry_commit_unknown_total[2m] offset 15m) >= 0
          or last_over_time(spanner_retry_commit_unknown_total[15m])
      - record: spanner_retry:hook_failures:recent
        expr: >
          last_over_time(spanner_retry_hook_failures_total[15m])
            - last_over_time(spanner_retry_hook_failures_total[2m] offset 15m) >= 0
          or last_over_time(spanner_retry_hook_failures_total[15m])
      - record: spanner_retry:guard_hits:recent
        expr: >
          last_over_time(spanner_retry_guard_hits_total[15m])
            - last_over_time(spanner_retry_guard_hits_total[2m] offset 15m) >= 0
          or last_over_time(spanner_retry_guard_hits_total[15m])
      - record: spanner_retry:deliveries:recent
        expr: >
          last_over_time(spanner_retry_outbox_deliveries_total[15m])
            - last_over_time(spanner_retry_outbox_deliveries_total[2m] offset 15m) >= 0
          or last_over_time(spanner_retry_outbox_deliveries_total[15m])
      - record: spanner_retry:retries:recent
        expr: >
          last_over_time(spanner_retry_retries_total[3m])
            - last_over_time(spanner_retry_retries_total[2m] offset 3m) >= 0
          or last_over_time(spanner_retry_retries_total[3m])
      - record: spanner_retry:calls:recent
        expr: >
          last_over_time(spanner_retry_transaction_duration_seconds_count[3m])
            - last_over_time(spanner_retry_transaction_duration_seconds_count[2m] offset 3m) >= 0
          or last_over_time(spanner_retry_transaction_duration_seconds_count[3m])
      - record: spanner_retry:call_seconds:recent
        expr: >
          last_over_time(spanner_retry_transaction_duration_seconds_sum[3m])
            - last_over_time(spanner_retry_transaction_duration_seconds_sum[2m] offset 3m) >= 0
          or last_over_time(spanner_retry_transaction_duration_seconds_sum[3m])

      # The calls that the database let down, as opposed to those that the application turned down.
      - record: spanner_retry:calls_let_down:recent
        expr: >
          spanner_retry:calls:recent{error_type=~"spanner_retry.errors.(RetriesExhausted|DatabaseUnhealthy)|google.api_core.exceptions.(DeadlineExceeded|Unauthenticated|PermissionDenied)"}

      - alert: SpannerCommitUnknown
        expr: >
          sum by (db_namespace, spanner_retry_transaction_name)
            (spanner_retry:commit_unknown:recent) > 0
        labels: {severity: page}
        annotations:
          summary: A commit of {{ $labels.spanner_retry_transaction_name }} may or may not have been applied.
          runbook: docs/reference/runbook.md#spannercommitunknown

      # In an outage each call takes its whole deadline, so few end. Their time shows it sooner.
      - alert: SpannerCallsFailing
        expr: >
          sum by (db_namespace) (spanner_retry:calls_let_down:recent)
            / sum by (db_namespace) (spanner_retry:calls:recent) > 0.25
          or (
            sum by (db_namespace) (spanner_retry:call_seconds:recent and spanner_retry:calls_let_down:recent)
              / sum by (db_namespace) (spanner_retry:call_seconds:recent) > 0.5
            and sum by (db_namespace) (spanner_retry:calls_let_down:recent) >= 3
          )
        labels: {severity: page}
        annotations:
          summary: Calls to {{ $labels.db_namespace }} are giving up or being refused.
          runbook: docs/reference/runbook.md#spannercallsfailing

      - alert: SpannerUnhealthy
        expr: max by (db_namespace) (spanner_retry_health_state) > 0
        labels: {severity: page}
        annotations:
          summary: A health monitor is refusing calls to {{ $labels.db_namespace }}.
          runbook: docs/reference/runbook.md#spannerunhealthy

      - alert: SpannerGuardRejecting
        expr: >
          sum by (db_namespace, spanner_retry_transaction_name)
            (spanner_retry:guard_hits:recent{spanner_retry_guard_mode="raise"}) > 0
        labels: {severity: page}
        annotations:
          summary: The guard is stopping a side effect in {{ $labels.spanner_retry_transaction_name }}.
          runbook: docs/reference/runbook.md#spannerguardrejecting

      - alert: SpannerHookFailed
        expr: >
          sum by (db_namespace, spanner_retry_transaction_name)
            (spanner_retry:hook_failures:recent) > 0
        labels: {severity: ticket}
        annotations:
          summary: A hook of {{ $labels.spanner_retry_transaction_name }} raised, and will not run again.
          runbook: docs/reference/runbook.md#spannerhookfailed

      - alert: SpannerRetryStorm
        expr: >
          sum by (db_namespace, spanner_retry_transaction_name) (spanner_retry:retries:recent) >= 20
          unless
          sum by (db_namespace, spanner_retry_transaction_name) (spanner_retry:retries:recent)
            <= 3 * sum by (db_namespace, spanner_retry_transaction_name) (spanner_retry:calls:recent)
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: Calls of {{ $labels.spanner_retry_transaction_name }} average more than three retries.
          runbook: docs/reference/runbook.md#spannerretrystorm

      - alert: SpannerOutboxGrowing
        expr: max by (db_namespace) (spanner_retry_outbox_oldest_due_age_seconds) > 5 * 60
        labels: {severity: ticket}
        annotations:
          summary: A message in {{ $labels.db_namespace }} has been due for over five minutes.
          runbook: docs/reference/runbook.md#spanneroutboxgrowing

      # A message that waits out a backoff is not due, so the alert above would miss these.
      - alert: SpannerDeliveriesFailing
        expr: >
          sum by (db_namespace, spanner_retry_outbox_name)
            (spanner_retry:deliveries:recent{spanner_retry_outcome=~"failed|dead"})
          / sum by (db_namespace, spanner_retry_outbox_name) (spanner_retry:deliveries:recent) > 0.25
        labels: {severity: ticket}
        annotations:
          summary: The durable hook {{ $labels.spanner_retry_outbox_name }} keeps raising.
          runbook: docs/reference/runbook.md#spannerdeliveriesfailing

      - alert: SpannerDeadMessages
        expr: >
          max by (db_namespace) (spanner_retry_outbox_dead) > 0
          or sum by (db_namespace) (spanner_retry:deliveries:recent{spanner_retry_outcome="dead"}) > 0
            unless on (db_namespace) spanner_retry_outbox_dead
        labels: {severity: ticket}
        annotations:
          summary: Messages in {{ $labels.db_namespace }} have used up their deliveries.
          runbook: docs/reference/runbook.md#spannerdeadmessages

      # A relay of release 0.2 has no gauge for its health, so its count of the dead stands in.
      - alert: SpannerNoRelay
        expr: >
          count by (db_namespace) (
            last_over_time(spanner_retry_outbox_messages_total[60m])
            or last_over_time(spanner_retry_outbox_relay_healthy[60m])
            or last_over_time(spanner_retry_outbox_dead[60m])
          )
          unless on (db_namespace) (
            spanner_retry_outbox_relay_healthy == 1
            or spanner_retry_outbox_dead unless spanner_retry_outbox_relay_healthy
          )
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Durable hooks are in use on {{ $labels.db_namespace }}, and no healthy relay is running.
          runbook: docs/reference/runbook.md#spannernorelay
