from xml.etree import ElementTree

from dstackd.simulation.policies import POLICIES
from tests.support.command import only_line, run_dstackd

SMALL = ("simulate", "--hosts", "4", "--gpus", "2", "--days", "0.5", "--projects", "2", "--weight", "p2=3")


def test_a_seed_decides_the_tables_and_the_plot_and_no_data_folder_is_made(tmp_path):
    first, again, other = (
        run_dstackd(tmp_path, *SMALL, "--seed", seed, "--plot", f"{number}.svg", "--policy", *POLICIES)
        for number, seed in enumerate("778")
    )

    assert (first.returncode, first.stderr) == (0, "")
    assert first.stdout == again.stdout != other.stdout
    _, *tables = first.stdout.split("\n\n")
    assert [{line.split()[0] for line in it.splitlines()[1:]} for it in tables] == [set(POLICIES)] * 4
    assert "75.0%" in tables[2]
    assert (picture := (tmp_path / "0.svg").read_text()) == (tmp_path / "1.svg").read_text()
    assert len(ElementTree.fromstring(picture).findall(".//{*}polyline")) == len(POLICIES)
    assert "has not been used by a server" in only_line(run_dstackd(tmp_path, "simulate", "--history"))
    assert "--hosts is for a generated" in only_line(run_dstackd(tmp_path, *SMALL, "--history"))
    assert "'nan' is not a number from" in run_dstackd(tmp_path, "simulate", "--load", "nan").stderr
    assert not (tmp_path / "data").exists()
