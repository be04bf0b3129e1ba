import pytest


@pytest.fixture(autouse=True)
def quick_clients(settings):
    """Otherwise each test client lists the admin's static files first, which takes longer than a request."""
    settings.WHITENOISE_AUTOREFRESH = True
