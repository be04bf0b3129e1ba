import pytest

# Keeps the tests in one process, so that their server is started once.
shares_server = pytest.mark.xdist_group("proxy")
