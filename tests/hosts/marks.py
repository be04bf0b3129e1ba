import pytest

from tests.support.machines import in_namespace

needs_namespace = pytest.mark.skipif(not in_namespace(), reason="needs root and scripts/in-namespace")
