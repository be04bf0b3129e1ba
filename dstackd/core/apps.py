from django.apps import AppConfig
from django.contrib.admin import apps as admin_apps
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created


class CoreConfig(AppConfig):
    name = "dstackd.core"
    verbose_name = "Team"

    def ready(self) -> None:
        connection_created.connect(_keep_plans)


class ConsoleConfig(admin_apps.AdminConfig):
    default_site = "dstackd.core.admin_site.ConsoleSite"


def _keep_plans(connection: BaseDatabaseWrapper, **_: object) -> None:
    if connection.vendor == "postgresql":
        from dstackd.core.kept_plans import PlanKeepingCursor  # An embedded server never loads psycopg2.

        connection.connection.cursor_factory = PlanKeepingCursor
