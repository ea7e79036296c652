"""Our tables, so that `flush` empties them. These models are not for queries, and show no rows."""

from typing import Any

from django.db import models

from ..idempotency._keys import KEYS
from ..idempotency._settling import COMMITS
from ..outbox._rows import FLOORS, LINES, OUTBOX, PLACES


class _NoRows(models.Manager):  # type: ignore[misc]
    """Keeps `dumpdata` and serialized rollback from saving a row without its other columns."""

    def get_queryset(self) -> Any:
        return super().get_queryset().none()


class _Table(models.Model):  # type: ignore[misc]
    id = models.CharField(primary_key=True, max_length=64)
    objects = _NoRows()

    class Meta:
        abstract = True
        base_manager_name = "objects"
        default_permissions = ()
        required_db_vendor = "spanner"


class Commit(_Table):
    class Meta(_Table.Meta):
        db_table = COMMITS.name


class Key(_Table):
    id = models.CharField(primary_key=True, max_length=64, db_column="key_hash")

    class Meta(_Table.Meta):
        db_table = KEYS.name


class Message(_Table):
    class Meta(_Table.Meta):
        db_table = OUTBOX.name


class Floor(_Table):
    class Meta(_Table.Meta):
        db_table = FLOORS.name


class Place(_Table):
    class Meta(_Table.Meta):
        db_table = PLACES.name


class Line(_Table):
    id = models.CharField(primary_key=True, max_length=64, db_column="key_hash")

    class Meta(_Table.Meta):
        db_table = LINES.name
