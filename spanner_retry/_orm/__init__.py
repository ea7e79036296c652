"""SQLAlchemy and Django. Neither is imported until one of its objects is passed as a database."""

from .binding import Binding, Orm, joining
from .finding import around_deliveries, is_orm, resolve

__all__ = ["Binding", "Orm", "around_deliveries", "is_orm", "joining", "resolve"]
