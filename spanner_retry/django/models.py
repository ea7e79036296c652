"""Our tables, so that `flush` empties them. These models are not for queries, and show no rows."""

from typing import Any

from django.db import models

from .._stored.tables import Table
from ..idempotency._keys import KEYS
from ..idempotency._settling import COMMITS
from ..outbox._rows import FLOORS, LINES, OUTBOX, PLACES


class _NoRows(models.Manager):  # type: ignore[misc]
    """Keeps `dumpdata` and serialized rollback from saving a row without its other columns."""

    def get_queryset(self) -> Any:
        return super().get_queryset().none()


class _Table(models.Model):  # type: ignore[misc]
    objects = _NoRows()

    class Meta:
        abstract = True
        base_manager_name = "objects"
        default_permissions = ()
        required_db_vendor = "spanner"


def _model(name: str, table: Table) -> type:
    """Make the model of a table, whose one field is the table's key."""
    column = None if table.columns[0].name == "id" else table.columns[0].name
    key = models.CharField(primary_key=True, max_length=64, db_column=column)
    meta = type("Meta", (_Table.Meta,), {"db_table": table.name})
    return type(name, (_Table,), {"__module__": __name__, "id": key, "Meta": meta})


Commit = _model("Commit", COMMITS)
Key = _model("Key", KEYS)
Message = _model("Message", OUTBOX)
Floor = _model("Floor", FLOORS)
Place = _model("Place", PLACES)
Line = _model("Line", LINES)
