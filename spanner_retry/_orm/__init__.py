"""SQLAlchemy and Django. Neither is imported until one of its objects is passed as a database."""

from .binding import Binding, Orm, joining
from .finding import around_delivery, is_orm, resolve
from .slate import CleanSlate

__all__ = ["Binding", "CleanSlate", "Orm", "around_delivery", "is_orm", "joining", "resolve"]
