import ast
import hashlib
import io
import sys
import zipfile

from fleets.link.bundle import agent_bundle

from .driver import FOREVER, Link


def test_the_bundle_is_deterministic_and_named_by_its_content() -> None:
    bundle = agent_bundle()
    agent_bundle.cache_clear()
    assert agent_bundle() == bundle
    assert bundle.name == f"agent-{hashlib.sha256(bundle.content).hexdigest()[:16]}.pyz"
    entries = zipfile.ZipFile(io.BytesIO(bundle.content)).infolist()
    assert {entry.date_time for entry in entries} == {(1980, 1, 1, 0, 0, 0)}


def test_the_sources_are_python_3_8_and_import_only_the_standard_library_up_front() -> None:
    archive = zipfile.ZipFile(io.BytesIO(agent_bundle().content))
    for name in set(archive.namelist()) - {"__main__.py"}:
        module = ast.parse(archive.read(name), name, feature_version=(3, 8))
        imports = [node for node in ast.walk(module) if isinstance(node, ast.Import | ast.ImportFrom)]
        assert all(node in module.body for node in imports), name
        absolute = {alias.name for node in imports if isinstance(node, ast.Import) for alias in node.names}
        absolute |= {
            str(node.module) for node in imports if isinstance(node, ast.ImportFrom) and not node.level
        }
        assert {each.partition(".")[0] for each in absolute} <= sys.stdlib_module_names, name


def test_jobs_start_and_stop_after_the_bundle_is_deleted(link: Link) -> None:
    link.host.bundle.unlink()
    job = link.start(FOREVER)
    link.wait_for("started", job)
    link.desire(job, "stop")
    assert link.ended(job)["ending"] == "stopped"
