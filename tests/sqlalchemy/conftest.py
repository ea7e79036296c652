from ..orm.conftest import orm  # noqa: F401
