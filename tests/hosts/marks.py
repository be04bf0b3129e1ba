import pytest

from tests.support.machines import in_namespace

needs_namespace = pytest.mark.skipif(not in_namespace(), reason="needs root and scripts/in-namespace")

# Each names a shared server, and keeps its tests in one process so that it is started once.
patient = pytest.mark.xdist_group("patient")
hasty = pytest.mark.xdist_group("hasty")
apart = pytest.mark.xdist_group("apart")  # Patient too, but for one module, so that the load is shared out.

# A host that is restored once it shows as unreachable may need 14 s of its silence to be connected again.
HASTY_SETTINGS = {"host_timeout_seconds": 24, "host_setup_seconds": 15}
