import pytest

from tests.core.policies import scripted

ENTRY_POINTS = f"""
[dstackd.policies]
first = {scripted.__name__}:first
second = {scripted.__name__}:second
broken = no_such_module:policy
inert = {scripted.__name__}:SCRIPT

[dstack.plugins]
theirs = no_such_module:Plugin
"""


@pytest.fixture
def use_policies(settings, monkeypatch, tmp_path):
    """Takes functions named `first` and `second`, and puts them to use in the order given."""
    (metadata := tmp_path / "site" / "scripted-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: scripted\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(metadata.parent)

    def use(**policies):
        scripted.SCRIPT.update(policies)
        settings.PLUGINS = tuple(policies)

    return use
