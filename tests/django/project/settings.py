import json
import os

from spanner_retry._core.client.classes import skip_region_lookup

skip_region_lookup()
given = json.loads(os.environ["SETTINGS"])
spanner = {"ENGINE": "django_spanner", "PROJECT": "test-project", "INSTANCE": "test-instance"}

DATABASES = {
    "default": {**spanner, "NAME": given["NAME"], "TEST": {"NAME": f"t{given['NAME']}"}},
    "other": {**spanner, "NAME": given.get("OTHER", "none")},
    "local": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
INSTALLED_APPS = ["bank"]
INSTALLED_APPS += ["spanner_retry.django"] if given.get("HAS_APP", True) else []
INSTALLED_APPS += [given["CACHE"]] if "CACHE" in given else []
MIGRATION_MODULES = given.get("MIGRATION_MODULES", {})
ROOT_URLCONF = "bank.urls"
SECRET_KEY = "test"

CACHALOT_DATABASES = ["default"]
CACHEOPS = {"bank.*": {"ops": "all", "timeout": 600}}
CACHEOPS_REDIS = given.get("CACHEOPS_REDIS")

if given.get("ALLAUTH"):
    INSTALLED_APPS += [f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")]
    INSTALLED_APPS += ["django_spanner", "allauth", "allauth.account"]
    DATABASES["default"]["ATOMIC_REQUESTS"] = True
    ALLOWED_HOSTS = ["testserver"]
    MIDDLEWARE = [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "allauth.account.middleware.AccountMiddleware",
        "spanner_retry.django.AtomicRequestsMiddleware",
    ]
    ROOT_URLCONF = "allauth.urls"
    TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
