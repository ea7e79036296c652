"""Four threads move money through SQLAlchemy. It needs the `sqlalchemy` extra."""

from concurrent.futures import ThreadPoolExecutor

from bank import balances, open_bank
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from spanner_retry import after_commit, transactional

new_session, receipts = sessionmaker(), []


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "Accounts"
    id: Mapped[str] = mapped_column(primary_key=True)
    balance: Mapped[int]


@transactional(new_session)
def pay_bob(session, amount):
    alice, bob = session.get(Account, "alice"), session.get(Account, "bob")
    alice.balance -= amount
    bob.balance += amount
    after_commit(receipts.append, amount)


with open_bank(alice=100, bob=0) as (_, database), ThreadPoolExecutor(4) as pool:
    new_session.configure(bind=create_engine(f"spanner+spanner:///{database.name}"))
    list(pool.map(pay_bob, [5] * 12))
    print(f"{balances(database)}, {len(receipts)} receipts")
