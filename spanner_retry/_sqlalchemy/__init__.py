"""Running a call through SQLAlchemy. Nothing here is imported until the program has imported it."""
