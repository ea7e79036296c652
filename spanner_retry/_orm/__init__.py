"""Running a call through SQLAlchemy or Django.

Both ORMs sit on the client's DB-API driver, which replays statements after an abort and never runs
the user's code again. So for each attempt a *binding* gives the ORM a connection of ours, whose
statements run in that attempt's transaction. The ORM is told of the commit or the rollback once we
know which it was. Neither is imported until one of its objects is passed as a database.
"""
