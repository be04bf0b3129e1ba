"""A real link and a real agent, and a job that prints faster than the database takes it."""

import threading
import tracemalloc
from uuid import uuid4

import psutil
import pytest
from django.db import transaction
from django.utils import timezone

from fleets.link.link import Link
from fleets.local import join_local_fleet
from fleets.models import Allocation, Instance
from tests.support.deployments import kill_processes_of
from tests.support.passes import schedule_project
from tests.support.waiting import wait_until

FLOOD_BYTES = 40 * 2**20


@pytest.fixture
def agent(project, settings, tmp_path):
    """The local fleet's, once the link has taken it in."""
    settings.DATA_DIR, machine_id = tmp_path, uuid4()
    instance, link = join_local_fleet(project, machine_id, blocks=1), Link(machine_id)
    (thread := threading.Thread(target=link.run, daemon=True)).start()
    try:
        wait_until(Instance.objects.filter(status="idle").exists, what="the agent")
        yield next(
            it for it in psutil.Process().children() if str(instance.id) in str(it.as_dict(["cmdline"]))
        )
    finally:
        link.stop()
        thread.join()
        kill_processes_of(tmp_path)


@pytest.mark.django_db(transaction=True)
def test_output_that_is_not_stored_yet_waits_on_the_host_and_not_in_the_server(api, project, agent, tmp_path):
    gate = "until [ -e go ]; do sleep 0.05; done"
    api.submit(gate, f"head -c {FLOOD_BYTES} /dev/urandom", "touch printed", working_dir=str(tmp_path))
    schedule_project(project.id, now=timezone.now())
    wait_until(Allocation.objects.exclude(started_at=None).exists, what="the job to start")

    tracemalloc.start()
    try:
        with transaction.atomic():
            Allocation.objects.select_for_update().get()  # Until the block ends, nothing can be stored.
            (tmp_path / "go").touch()
            wait_until((tmp_path / "printed").exists)
            wait_until(lambda: agent.status() == psutil.STATUS_SLEEPING, what="the agent to send all it may")
        wait_until(
            Allocation.objects.filter(output_size=FLOOD_BYTES).exists, timeout=180, what="the whole log"
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < FLOOD_BYTES * 0.6
