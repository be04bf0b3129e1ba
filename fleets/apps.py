from django.apps import AppConfig


class FleetsConfig(AppConfig):
    name = "fleets"

    def ready(self) -> None:
        from backends.actions import withdrawing
        from dstackd.core.actions.projects import deleting_project
        from fleets.actions import refuse_while_it_has_fleets
        from fleets.audit.actions import refuse_while_it_has_orphans
        from fleets.cloud.accounts import refuse_while_it_has_machines
        from fleets.gateways.actions import refuse_while_it_has_gateways, refuse_while_project_has_gateways
        from fleets.volumes.actions import refuse_while_it_has_volumes, refuse_while_project_has_volumes

        deleting_project.connect(refuse_while_it_has_fleets)
        deleting_project.connect(refuse_while_project_has_volumes)
        deleting_project.connect(refuse_while_project_has_gateways)
        for refuse in (
            refuse_while_it_has_gateways,
            refuse_while_it_has_machines,
            refuse_while_it_has_volumes,
            refuse_while_it_has_orphans,
        ):
            withdrawing.connect(refuse)
