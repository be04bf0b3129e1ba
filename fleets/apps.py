from django.apps import AppConfig


class FleetsConfig(AppConfig):
    name = "fleets"

    def ready(self) -> None:
        from dstackd.core.actions.projects import deleting_project
        from fleets.actions import refuse_while_it_has_fleets

        deleting_project.connect(refuse_while_it_has_fleets)
