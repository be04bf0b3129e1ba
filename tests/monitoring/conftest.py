import pytest

from dstackd.core.tallies import unstored_amounts


@pytest.fixture(autouse=True)
def nothing_counted_yet():
    with unstored_amounts() as of_earlier_tests:
        of_earlier_tests.clear()
