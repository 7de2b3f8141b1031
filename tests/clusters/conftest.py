"""These tests start servers, so `tox -e clusters` runs them in namespaces of their own."""

import os
import socket
import subprocess

import pytest


@pytest.fixture(scope="session", autouse=True)
def network():
    """A network that leads nowhere. The servers refuse a host that has only loopback."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.getpid() != 1:
        pytest.exit(
            "Run these with `tox -e clusters`, which gives them namespaces of their own.", 1
        )
    for command in (
        "link set lo up",
        "link add wire type veth peer name nowhere",
        "address add 10.77.0.1/24 dev wire",
        "link set wire up",
        "link set nowhere up",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    socket.sethostname("localhost")
