import json
from contextlib import suppress
from dataclasses import replace
from itertools import count, product
from uuid import uuid4

import pytest

from backends.errors import BackendError, Fatal
from backends.protocol import MachineState, RegistryLogin, ResourceKind
from tests.backends.runpod.support import BIG, REGION, launched, order
from tests.backends.support import LOGIN, make_backend
from tests.standins.clouds.base import Response


def spoil_call(cloud, number, how):
    """The call with this number, from now, is refused or loses its answer."""
    numbers = count()

    def answer(request):
        if next(numbers) == number:
            cloud.fail("any", how)
        return type(cloud).answer(cloud, request)

    cloud.answer = answer


def test_no_login_is_left_whichever_call_fails(cloud, backend):
    strangers = make_backend(cloud)
    launched(strangers, login=LOGIN)
    theirs = cloud.leftovers()
    pod, cluster = order(backend, login=LOGIN), order(backend, BIG, is_cluster=True, login=LOGIN)
    for wanted, number, how in product((pod, cluster), range(7), ("throttled", "drop_after")):
        fresh = replace(wanted, token=uuid4())
        ticket = backend.prepare(fresh) if wanted is pod else backend.prepare_group(fresh, 2)
        spoil_call(cloud, number, how)
        with suppress(BackendError):
            backend.launch(ticket)
        try:
            machine = backend.terminate(ticket)
        except BackendError:
            machine = backend.terminate(ticket)
        assert machine is None or machine.state is MachineState.GONE
        assert (len(cloud.machines()), cloud.leftovers()) == (1, theirs), (number, how)
    assert {vm.login for vm in cloud.vms} == {(LOGIN.username, LOGIN.password)}


def test_a_launch_that_is_repeated_uses_the_login_that_it_has_stored(cloud, backend):
    ticket = backend.prepare(order(backend, login=LOGIN))
    cloud.fail("launch", "throttled")
    with pytest.raises(BackendError):
        backend.launch(ticket)
    backend.launch(ticket)
    assert len(cloud.logins) == 1

    cloud.hook(
        "after", "terminate", lambda: cloud.hook("after", "other", lambda: cloud.fail("other", "fatal"))
    )
    assert backend.terminate(ticket).state is MachineState.LEAVING
    assert (backend.terminate(ticket), cloud.logins) == (None, {})


def test_the_audit_can_remove_a_login_once_its_pod_is_gone(cloud, backend):
    launched(make_backend(cloud), login=LOGIN)
    ticket = launched(backend, login=LOGIN)
    pod, login = backend.inventory().resources
    assert (login.kind, login.region, login.token) == (ResourceKind.LOGIN, REGION, ticket.token)
    with pytest.raises(Fatal, match="in use"):
        backend.remove(login)
    for resource in (pod, login, login):
        backend.remove(resource)
    assert (backend.inventory().resources, len(cloud.logins)) == ([], 1)


def test_no_error_quotes_the_password_or_the_key(cloud, backend):
    ticket = backend.prepare(order(backend, login=LOGIN))
    for status in (400, 422, 500):
        cloud.create_login = lambda body, status=status: Response(status, body)
        with pytest.raises(BackendError, match="registry_auth") as raised:
            backend.launch(ticket)
        assert LOGIN.password not in str(raised.value)
    cloud.get_account = lambda _: Response(401, json.dumps({"detail": f"bad key {cloud.key}"}).encode())
    assert [it.message[-16:] for it in backend.diagnose()] == ["bad key (hidden)"]
    with pytest.raises(Fatal, match="`password` has 1 to 16,384"):
        backend.prepare(order(backend, login=RegistryLogin("robot", "")))
