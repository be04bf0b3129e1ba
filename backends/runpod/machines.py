"""Pods and clusters, from launch to end. Runpod has no idempotency key, so a ticket's are found by name."""

from backends.errors import Fatal
from backends.protocol import Json, Machine, MachineState, Ticket
from backends.runpod import logins, pods
from backends.runpod.api import RunpodApi


def launch(api: RunpodApi, ticket: Ticket) -> Machine:
    body = dict(ticket.request["body"])
    if ticket.request["has_login"]:
        body["registry"] = logins.provide(api, ticket)
    return Machine(api.rent(f"/{ticket.request['kind']}", body)["id"], MachineState.STARTING)


def find(api: RunpodApi, ticket: Ticket) -> Machine | None:
    api.pace_look(ticket.token)
    if not (named := _named(api, ticket)):
        return None
    if ticket.request["kind"] == "pods":
        return pods.look_at(api, named[0])
    is_up = bool(named[0]["pods"]["byStatus"].get("RUNNING"))
    return Machine(named[0]["id"], MachineState.RUNNING if is_up else MachineState.STARTING)


def find_members(api: RunpodApi, ticket: Ticket) -> list[Machine]:
    """It shares the turn of the `find` before it. Waiting for a second would start the look over for ever."""
    if not (named := _named(api, ticket)):
        return []
    cluster = named[0]
    members = (api.find(f"/clusters/{cluster['id']}/pods") or {}).get("pods") or ()
    by_rank = {pod["cluster"]["rank"]: pod for pod in members}
    if not by_rank or None in by_rank:
        return []
    # All have one image, so the first one's log tells what is wrong with that.
    return [
        pods.look_at(api, by_rank[rank], reads_log=rank == 0)
        if rank in by_rank
        else Machine(f"{cluster['id']}/{rank}", MachineState.GONE)
        for rank in range(cluster["compute"]["podCount"])
    ]


def terminate(api: RunpodApi, ticket: Ticket) -> Machine | None:
    named = _named(api, ticket)
    for each in named:
        api.delete(f"/{ticket.request['kind']}/{each['id']}")
    if ticket.request["has_login"]:
        try:
            logins.withdraw(api, ticket)
        except Fatal:
            if not named:
                raise
            return Machine(named[0]["id"], MachineState.LEAVING)  # Runpod may still count it as a user.
    return Machine(named[0]["id"], MachineState.GONE) if named else None


def _named(api: RunpodApi, ticket: Ticket) -> list[Json]:
    """The oldest first."""
    kind, name = ticket.request["kind"], ticket.request["body"]["name"]
    listed = api.every(f"/{kind}", kind)
    return [it for it in listed if it["name"].startswith(name) and it.get("status") != "TERMINATED"]
