"""What a host or a cloud itself shows."""

from tests.support.waiting import wait_until


def wait_until_clean(host):
    """No file and no process of the agent or its jobs is left."""
    try:
        wait_until(lambda: not host.files() and not host.processes(), what="a clean host")
    except TimeoutError as error:
        error.add_note(f"Left: {host.files()} {host.commands()}")
        raise


def wait_for_no_machine(cloud, api):
    wait_until(lambda: not api.post("/api/instances/list", {"only_active": True}), what="no instance")
    assert cloud.machines() == []


def logins(host):
    return host.log().count("Accepted publickey")


def is_running(host, command):
    return command in host.commands()
