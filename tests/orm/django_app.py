"""The bank, through Django."""

import django
from django.conf import settings
from django.db import IntegrityError, connection, connections, models, transaction
from google.api_core.datetime_helpers import DatetimeWithNanoseconds

from .bank import OrmBank

APPS = "admin", "auth", "contenttypes", "messages", "sessions"
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
settings.configure(
    ALLOWED_HOSTS=["testserver"],
    DATABASES={
        "default": {
            "ENGINE": "django_spanner",
            "PROJECT": "test-project",
            "INSTANCE": "test-instance",
            "NAME": "not yet",
        },
        "local": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
    },
    EMAIL_BACKEND="django.core.mail.backends.locmem.EmailBackend",
    INSTALLED_APPS=[
        "django_spanner",
        *(f"django.contrib.{name}" for name in APPS),
        "simple_history",
        "tests.orm.shop",
    ],
    LOGGING_CONFIG=None,
    MIDDLEWARE=MIDDLEWARE,
    PASSWORD_HASHERS=["tests.orm.shop.Hasher"],
    SECRET_KEY="test",
    STATIC_URL="/static/",
    TEMPLATES=[
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "APP_DIRS": True,
            "OPTIONS": {"context_processors": PROCESSORS},
        }
    ],
)
django.setup()
connections["default"]  # Imports the backend, which makes timestamps compare equal too easily.
DatetimeWithNanoseconds.__eq__ = DatetimeWithNanoseconds.__base__.__eq__


class Account(models.Model):
    id = models.CharField(primary_key=True, max_length=64, db_column="Id")
    balance = models.IntegerField(db_column="Balance")

    class Meta:
        app_label, db_table = "bank", "Accounts"


def point_at(database):
    connection.connection = None  # Closing it would wait for the last test's proxy.
    options = {"client": database._instance._client}
    connection.settings_dict.update(NAME=database.database_id, OPTIONS=options)


class DjangoBank(OrmBank):
    IntegrityError = IntegrityError

    def __init__(self, database, direct, faults):
        point_at(database)
        super().__init__(connection, direct, faults)

    def execute(self, handle, sql):
        with handle.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchall()

    def insert_many(self, handle, *ids):
        sql = "INSERT INTO Accounts (Id, Balance) VALUES (%s, 0)"
        handle.cursor().executemany(sql, [[each] for each in ids])

    def debit(self, handle=None):
        alice = Account.objects.get(id="alice")
        alice.balance -= 10
        alice.save()

    def credit(self, handle):
        sql = "UPDATE Accounts SET Balance = Balance + %s WHERE Id = 'bob'"
        handle.cursor().executemany(sql, [[4], [6]])

    def plainly(self, callback):
        with transaction.atomic():
            callback(connection)

    def assert_left_as_it_was(self):
        wrapper = connections["default"]
        assert not (wrapper.in_atomic_block or wrapper.needs_rollback or wrapper.atomic_blocks)
        assert type(wrapper.connection).__name__ in ("NoneType", "Connection")
        assert "savepoint" not in vars(wrapper) and connections["local"].execute_wrappers == []
