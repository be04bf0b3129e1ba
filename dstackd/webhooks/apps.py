from django.apps import AppConfig


class WebhooksConfig(AppConfig):
    name = "dstackd.webhooks"

    def ready(self) -> None:
        from dstackd.core.actions.projects import deleting_project
        from dstackd.webhooks.actions import delete_webhooks_with_project

        deleting_project.connect(delete_webhooks_with_project)
