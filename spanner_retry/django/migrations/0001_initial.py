"""Tells Django of the models. It changes no table, since `apps.py` has already created them."""

from django.db import migrations, models


def _model(name: str, table: str, column: str | None = None) -> migrations.CreateModel:
    key = models.CharField(primary_key=True, max_length=64, serialize=False, db_column=column)
    options = {
        "db_table": table,
        "abstract": False,
        "base_manager_name": "objects",
        "default_permissions": (),
        "required_db_vendor": "spanner",
    }
    return migrations.CreateModel(name, [("id", key)], options)


_STATE = [
    _model("Commit", "spanner_retry_commits"),
    _model("Key", "spanner_retry_keys", "key_hash"),
    _model("Message", "spanner_retry_outbox"),
    _model("Floor", "spanner_retry_floors"),
    _model("Place", "spanner_retry_places"),
    _model("Line", "spanner_retry_lines", "key_hash"),
]


class Migration(migrations.Migration):  # type: ignore[misc]
    initial = True
    operations = (migrations.SeparateDatabaseAndState(state_operations=_STATE),)
