from django.apps import AppConfig


class CoreConfig(AppConfig):
    name = "dstackd.core"
    verbose_name = "Team"
