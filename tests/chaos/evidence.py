"""Reads the hosts, the cloud, the database and the API once the work is over, for the checker to judge."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle

from backends.protocol import TOKEN_TAG
from tests.chaos import checker
from tests.chaos.orders import RACK
from tests.support.fleets import SshFleet
from tests.support.waiting import wait_until

TIDYING_SECONDS = 90
_TABLES = {
    "run": "runs_run",
    "job": "runs_job",
    "instance": "fleets_instance",
    "fleet": "fleets_fleet",
    "volume": "fleets_volume",
}
_WITNESS = """
CREATE TABLE chaos_statuses (number bigserial, subject_id uuid, status text);
CREATE FUNCTION chaos_witness() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF OLD.status IS DISTINCT FROM NEW.status THEN
        INSERT INTO chaos_statuses (subject_id, status) VALUES (NEW.id, NEW.status);
    END IF;
    RETURN NULL;
END $$
"""


def witness_statuses(rig):
    """From now on PostgreSQL itself notes each status that is stored, with an event or without."""
    rig.query(_WITNESS)
    for table in _TABLES.values():
        rig.query(f"""
            CREATE TRIGGER witness AFTER INSERT OR UPDATE OF status ON {table}
                FOR EACH ROW EXECUTE FUNCTION chaos_witness();
            INSERT INTO chaos_statuses (subject_id, status) SELECT id, status FROM {table}
        """)


def find_violations(rig, accepted, ledgers):
    """It ends by deleting the fleets and the volumes, to see what is left of them."""
    ledgers.read(rig.hosts)
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(
            lambda api, order: _of_run(api, order, accepted[order], ledgers), cycle(rig.apis), accepted
        )
        yield from (violation for found in verdicts for violation in found)
    yield from checker.judge_owners(ledgers.lives)
    yield from _lasting(lambda: _of_idle_estate(rig))
    api = rig.server.api
    for kind in ("fleets", "volumes"):
        api.request(f"{kind}/delete", {"names": [row["name"] for row in api.post(f"{kind}/list")]})
    yield from _lasting(lambda: _of_deleted_estate(rig))
    if rig.cloud:
        yield from rig.cloud.hosts.leftovers
        yield from checker.judge_launches(vm.tags[TOKEN_TAG] for vm in rig.cloud.vms)
    yield from _of_histories(rig)
    yield from checker.judge_log(rig.server.log())


def _of_run(api, order, run_id, ledgers):
    run = api.get({"id": run_id})
    submissions = [
        checker.Submission(
            id=each["id"],
            life=ledgers.lives[each["id"]],
            status=each["status"],
            reason=each["termination_reason"],
            message=each["termination_reason_message"] or "",
            exit_status=each["exit_status"],
            log=api.logs(run, job_number, number),
        )
        for job_number, job in enumerate(run["jobs"])
        for number, each in enumerate(job["job_submissions"])
    ]
    found = checker.judge_run(order, run["status"], submissions, started_ids=ledgers.ids[order.name])
    return [f"{order.name} {each}." for each in found]


def _lasting(find):
    with suppress(TimeoutError):
        wait_until(lambda: not list(find()), timeout=TIDYING_SECONDS)
        return []
    return list(find())


def _of_idle_estate(rig):
    for host in rig.rack:
        name = host.folder.name
        commands = [line for line in host.commands() if "docker_engine" not in line]
        if len(commands) != 1 or ".pyz" not in commands[0]:
            yield f"{name} has the processes {commands}, and not just its agent."
        yield from (f"{name} has the folder {path}." for path in host.home.glob(".dstackd-agent/*/*/*"))
        yield from (
            f"{name} has the container of {it}." for it in (host.engine.containers() if host.engine else ())
        )
    rows = SshFleet(rig.server.api, RACK).instances()
    yield from (f"{row['name']} is {row['status']}." for row in rows if row["status"] != "idle")
    for vm in rig.cloud.machines() if rig.cloud else ():
        yield f"Machine {vm.id} is left over, with the volumes {list(vm.volumes)}."


def _of_deleted_estate(rig):
    api = rig.server.api
    yield from (
        f"{row['name']} is not deleted." for row in api.post("fleets/list") + api.post("volumes/list")
    )
    used = [host for host in rig.rack if (host.home / ".dstackd-agent").exists()]
    yield from (f"{host.folder.name} keeps the agent after it has left." for host in used)
    if cloud := rig.cloud:
        left = [*cloud.disks(), *cloud.addresses(), *cloud.placement_groups(), *cloud.leftovers()]
        yield from (f"The cloud still has {each}." for each in left)


def _of_histories(rig):
    """Events go by the order of their writing, since a skewed clock has set some of their times."""
    steps, stored = defaultdict(list), defaultdict(list)
    rig.query("BEGIN ISOLATION LEVEL REPEATABLE READ")
    for subject_id, *step in rig.query("""
        SELECT subject_id, previous_status, status FROM (
            SELECT DISTINCT ON (event_id) * FROM core_eventtarget ORDER BY event_id, id
        ) target JOIN core_event ON core_event.id = event_id WHERE status <> '' ORDER BY target.id
    """):
        steps[subject_id].append(step)
    for subject_id, status in rig.query("SELECT subject_id, status FROM chaos_statuses ORDER BY number"):
        stored[subject_id].append(status)
    for kind, table in _TABLES.items():
        for subject_id, name in rig.query(f"SELECT id, name FROM {table}"):
            found = checker.judge_history(kind, steps[subject_id], stored[subject_id])
            yield from (f"The {kind} {name} {each}." for each in found)
    rig.query("COMMIT")
