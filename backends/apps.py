from django.apps import AppConfig


class BackendsConfig(AppConfig):
    name = "backends"

    def ready(self) -> None:
        from backends.actions import delete_backends_of_project
        from backends.api import present_backends
        from dstackd.core.actions.projects import deleting_project
        from dstackd.core.api.projects import presenting_project

        deleting_project.connect(delete_backends_of_project)
        presenting_project.connect(present_backends)
