from . import hooks  # noqa: F401  As a view would.

urlpatterns = []
