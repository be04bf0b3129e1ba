import ast
import io
import subprocess
import sys
import zipfile
from importlib.util import MAGIC_NUMBER

from fleets.link.bundle import agent_bundle

from .driver import FOREVER, Link


def test_another_process_gives_the_bundle_the_same_name() -> None:
    script = "from fleets.link.bundle import agent_bundle; print(agent_bundle().name)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == agent_bundle().name


def test_a_python_of_another_version_runs_the_sources(tmp_path) -> None:
    archive = zipfile.ZipFile(io.BytesIO(agent_bundle().content))
    with zipfile.ZipFile(tmp_path / "agent.pyz", "w") as foreign:
        for name in archive.namelist():
            foreign.writestr(name, archive.read(name).replace(MAGIC_NUMBER, b"\0\0\r\n", 1))

    process = subprocess.run([sys.executable, "-I", "-S", tmp_path / "agent.pyz"], capture_output=True)

    assert process.stderr.startswith(b"usage: ")


def test_the_sources_are_python_3_8_and_import_only_the_standard_library_up_front() -> None:
    archive = zipfile.ZipFile(io.BytesIO(agent_bundle().content))
    for name in {name for name in archive.namelist() if name.endswith(".py")} - {"__main__.py"}:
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
