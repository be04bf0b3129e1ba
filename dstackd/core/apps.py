from django.apps import AppConfig
from django.contrib.admin import apps as admin_apps


class CoreConfig(AppConfig):
    name = "dstackd.core"
    verbose_name = "Team"


class ConsoleConfig(admin_apps.AdminConfig):
    default_site = "dstackd.core.admin_site.ConsoleSite"
