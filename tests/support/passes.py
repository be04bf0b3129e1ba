from fleets.sharing import domain_of
from runs.scheduler import schedule_domain


def schedule_project(project_id, *, now):
    schedule_domain(domain_of(project_id), now=now)
