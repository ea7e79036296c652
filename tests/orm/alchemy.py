"""The bank, through SQLAlchemy."""

import sqlalchemy as sa
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.orm import DeclarativeBase, mapped_column, relationship, sessionmaker

from .bank import OrmBank

DDL = [
    "CREATE TABLE Orders (Id INT64, Note STRING(64), Total INT64 DEFAULT (7), Extra JSON) "
    "PRIMARY KEY (Id)",
    "CREATE TABLE Tags (Id INT64) PRIMARY KEY (Id)",
    "CREATE TABLE OrderTags (OrderId INT64, TagId INT64) PRIMARY KEY (OrderId, TagId)",
]


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "Accounts"
    id = mapped_column("Id", sa.String, primary_key=True)
    balance = mapped_column("Balance", sa.Integer)


class Tag(Base):
    __tablename__ = "Tags"
    id = mapped_column("Id", sa.Integer, primary_key=True)


class Order(Base):
    __tablename__ = "Orders"
    id = mapped_column("Id", sa.Integer, primary_key=True)
    note = mapped_column("Note", sa.String)
    total = mapped_column("Total", sa.Integer, server_default="7")
    extra = mapped_column("Extra", MutableDict.as_mutable(sa.JSON(none_as_null=True)))
    tags = relationship(
        Tag,
        secondary=sa.Table(
            "OrderTags",
            Base.metadata,
            sa.Column("OrderId", sa.ForeignKey("Orders.Id")),
            sa.Column("TagId", sa.ForeignKey("Tags.Id")),
        ),
    )
    more_tags = relationship(Tag, secondary="OrderTags", lazy="write_only", overlaps="tags")


def engine_for(database, connect_args=None, **options):
    arguments = {"client": database._instance._client, **(connect_args or {})}
    url = f"spanner+spanner:///{database.name}"
    return sa.create_engine(url, connect_args=arguments, **options)


class EngineBank(OrmBank):
    IntegrityError = sa.exc.IntegrityError

    def __init__(self, database, direct, faults):
        self.engine = engine_for(database)
        super().__init__(self.engine, direct, faults)

    def execute(self, handle, sql):
        result = handle.execute(sa.text(sql))
        return result.all() if result.returns_rows else None

    def insert_many(self, handle, *ids):
        sql = "INSERT INTO Accounts (Id, Balance) VALUES (:id, 0)"
        handle.execute(sa.text(sql), [{"id": each} for each in ids])

    def debit(self, connection):
        alice = Account.id == "alice"
        balance = connection.scalar(sa.select(Account.balance).where(alice))
        connection.execute(sa.update(Account).where(alice).values(balance=balance - 10))

    def credit(self, handle):
        sql = "UPDATE Accounts SET Balance = Balance + :n WHERE Id = 'bob'"
        handle.execute(sa.text(sql), [{"n": 4}, {"n": 6}])

    def plainly(self, callback):
        with self.database.begin() as handle:
            callback(handle)

    def assert_left_as_it_was(self):
        assert self.engine.pool.checkedout() == 0


class SessionBank(EngineBank):
    def __init__(self, database, direct, faults):
        super().__init__(database, direct, faults)
        self.database = sessionmaker(self.engine)

    def debit(self, session):
        session.get(Account, "alice").balance -= 10
        session.flush()
