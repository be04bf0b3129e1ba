from django.apps import AppConfig


class RunsConfig(AppConfig):
    name = "runs"

    def ready(self) -> None:
        from dstackd.core.actions.projects import deleting_project
        from fleets.prices import repricing
        from runs.actions import refuse_while_it_has_active_runs
        from runs.repricing import reprice_jobs

        deleting_project.connect(refuse_while_it_has_active_runs)
        repricing.connect(reprice_jobs)
