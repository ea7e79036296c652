"""The app, which creates our tables whenever `migrate` runs on a Spanner database."""

from django.apps import AppConfig
from django.db import connections, router
from django.db.models.signals import pre_migrate

from .._api import databases
from .._core.runtime.drivers import THREADED
from .._stored.tables import DIALECTS, additions_for
from ..schema import TABLES


class SpannerRetryConfig(AppConfig):  # type: ignore[misc]
    name = "spanner_retry.django"
    label = "spanner_retry"
    verbose_name = "spanner-retry"

    def ready(self) -> None:
        pre_migrate.connect(_create_tables, sender=self)


def _create_tables(sender: AppConfig, using: str, **_: object) -> None:
    """Add our tables as `migrate` starts.

    This is no migration, because a project may turn those off, as many do for their tests.
    """
    if connections[using].vendor == "spanner" and router.allow_migrate(using, sender.label):
        database, _binding = databases.resolve(connections[using], THREADED)
        additions = additions_for(database, TABLES, DIALECTS["googlesql"])
        if additions:
            database.update_ddl([each.statement for each in additions]).result()
