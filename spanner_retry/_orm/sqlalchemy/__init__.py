"""The binding for SQLAlchemy."""
