import pytest

from dstackd.core.actions.projects import create_project
from dstackd.core.models import Member, User
from tests.support.estate import Estate


class Party:
    """A project, with the global admin's API in it."""

    def __init__(self, project, api):
        self.project, self.api, self.estate = project, api.using(project=project.name), Estate(project)

    def export(self, *importers, name="gpus", fleets=("rack",), **fields):
        names = [importer.project.name for importer in importers]
        body = {"name": name, "exported_fleets": list(fleets), "importer_projects": names}
        return self.api.post("exports/create", body | fields)

    def update(self, name="gpus", **fields):
        return self.api.post("exports/update", {"name": name, **fields})

    def fleets(self):
        listed = self.api.post("fleets/list", {"include_imported": True})
        return [f"{fleet['project_name']}/{fleet['name']}" for fleet in listed]


@pytest.fixture
def party(admin, api):
    return lambda name: Party(create_project(name, owner=admin, actor=None), api)


@pytest.fixture
def main(project, api, held_clock):
    return Party(project, api)


@pytest.fixture
def infra(party):
    """It has the fleet `rack`, with a host of two blocks."""
    infra = party("infra")
    infra.host = infra.estate.add_host(blocks=2, gpus=2, price=4)
    return infra


@pytest.fixture
def member(api_as):
    """Makes a user with these roles, and returns their API in the first project."""

    def make(name, *roles):
        api = api_as(name)
        for party, role in roles:
            Member.objects.create(project=party.project, user=User.objects.get(name=name), role=role)
        return api.using(project=roles[0][0].project.name)

    return make
