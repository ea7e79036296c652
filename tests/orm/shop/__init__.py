"""A Django app, with stock views of Django and of Django REST Framework."""

from django.contrib.auth.hashers import MD5PasswordHasher


class Hasher(MD5PasswordHasher):
    """Gives equal passwords equal hashes, so that tables can be compared."""

    def salt(self):
        return "s" * 22
