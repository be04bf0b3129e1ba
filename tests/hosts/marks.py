import pytest

from tests.support.machines import in_namespace

needs_namespace = pytest.mark.skipif(not in_namespace(), reason="needs root and scripts/in-namespace")

# Each names a shared server, and keeps its tests in one process so that it is started once.
patient = pytest.mark.xdist_group("patient")
hasty = pytest.mark.xdist_group("hasty")

HASTY_SETTINGS = {"host_timeout_seconds": 12, "host_setup_seconds": 8}
