"""A fleet shared by `dstack export`, and used by somebody who has no role in its project."""

import re
from uuid import uuid4

from tests.hosts.marks import patient
from tests.hosts.test_attach import add_member
from tests.support.attachments import Attachment
from tests.support.clients import Client
from tests.support.fleets import SMALL
from tests.support.proxied import Proxied
from tests.support.waiting import wait_until

pytestmark = patient

HOLD = "echo $KEY $IFACE $(cat note) held; until [ -e release ]; do sleep 0.05; done"


def test_an_importer_gets_its_share_and_attaches_and_serves_on_a_borrowed_host(
    server, api, fleet, lab, tmp_path
):
    host = lab.host()
    host.add_gpus(count=2)
    fleet.start(host, blocks=2, env={"IFACE": "ib0"})
    importer = api.using(project=f"p-{uuid4().hex[:8]}")
    api.post("/api/projects/create", {"project_name": importer.project})
    importer.post("secrets/create_or_update", {"name": "key", "value": "own"})
    _, ann = add_member(importer, "admin")
    owner, guest = (
        Client("0.22.5", tmp_path / it.project).sign_in(server.url, it.token, it.project) for it in (api, ann)
    )
    rack, export = f"{api.project}/rack", f"{api.project}/gpus"
    there = {"fleets": [rack], "resources": SMALL}

    printed = owner.cli("export", "create", "gpus", "--fleet", "rack", "--importer", ann.project)
    assert re.search(rf"gpus +rack +- +{ann.project}", printed)
    assert re.search(rf"{export} +rack", guest.cli("import"))
    assert rack in guest.cli("fleet")
    assert '"(hidden)"' in guest.cli("fleet", "get", rack, "--json")

    # The lender holds both GPUs, and is first in the queue.
    lasting, brief = fleet.hold(), fleet.hold()
    older = fleet.submit(HOLD, retry=True)
    importer.post("allowances/set", {"queue_duration": "1h", "max_gpus": {"H100": 1}})
    (guest.home / "note").write_text("uploaded")
    task = {"name": "fit", "commands": [HOLD], "env": {"KEY": "${{ secrets.key }}"}, "files": ["note:note"]}
    guest.apply(task | there)
    run = ann.post("runs/get", {"run_name": "fit"})
    wait_until(lambda: "busy" in ann.get(run)["status_message"], what="a wait without `retry`")
    api.stop(brief, abort=True)
    ann.wait_for_output(run, b"held")
    assert api.get(older)["status"] == "submitted"

    service = Proxied(server.url, ann, **there)
    wait_until(lambda: "quota" in ann.get(service.run)["status_message"], what="the service's reason")
    assert f"quota of project {ann.project} for H100 GPUs, 1, has too few left" in guest.cli("ps")
    api.stop(older, lasting, abort=True)
    importer.post("allowances/set", {"max_gpus": {}})
    service.ready()

    guest.cli("import", "delete", export, "-y")
    assert ann.post("fleets/list", {"include_imported": True}) == []
    assert service.call().status == 200
    service.end()
    with Attachment(ann, run) as job:
        job.attempt("touch release")
    assert (ann.wait(run)["status"], ann.logs(run).split()) == (
        "done",
        [b"own", b"ib0", b"uploaded", b"held"],
    )
