"""Kubernetes' jump pod, as a real sshd."""

import io
import socket
from contextlib import suppress

import paramiko
import pytest

from tests.backends.support import make_backend, prepare
from tests.hosts.marks import needs_namespace
from tests.support.cloud_hosts import LabHosts
from tests.support.clouds import new_cloud
from tests.support.lab import Lab
from tests.support.waiting import wait_until

pytestmark = [needs_namespace, pytest.mark.xdist_group("rentals")]


def connect(jump):
    with suppress(OSError), socket.create_connection((jump.hostname, jump.port)) as probe:
        if probe.recv(4):
            transport = paramiko.Transport((jump.hostname, jump.port))
            key = paramiko.Ed25519Key.from_private_key(io.StringIO(jump.private_key))
            transport.connect(username=jump.user, pkey=key)
            return transport
    return None


def test_it_leads_to_a_pods_sshd_and_opens_nothing_else():
    with Lab() as lab, new_cloud("kubernetes", hosts=LabHosts(lab)) as cloud:
        backend = make_backend(cloud)
        backend.launch(ticket := prepare(backend, cloud))
        machine = backend.find(ticket)

        def forward(port):
            return transport.open_channel("direct-tcpip", (machine.hostname, port), ("", 0))

        def greeting():
            with suppress(paramiko.ChannelException):
                return forward(machine.port).recv(4)

        with wait_until(lambda: connect(machine.jump)) as transport:
            assert wait_until(greeting) == b"SSH-"
            with pytest.raises(paramiko.ChannelException, match="Administratively prohibited"):
                forward(8080)
            with pytest.raises(paramiko.ChannelException):
                transport.open_session()
