"""docs/guide.md, followed as written."""

import re
import shlex
import shutil

from tests.hosts.marks import needs_namespace
from tests.support.clients import CLIENT_VERSIONS, REPOSITORY
from tests.support.deployments import DSTACKD, kill_processes_of
from tests.support.researchers import Researcher


class Newcomer(Researcher):
    def environment(self):
        usual = super().environment()
        return usual | {
            "PATH": f"{usual['PATH']}:{DSTACKD.parent}",
            "DOCKER_HOST": f"unix://{self.home}/none",
        }


def blocks(**replacements):
    text = (REPOSITORY / "docs/guide.md").read_text()
    for written, actual in replacements.items():
        text = text.replace(written, actual)
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text)


def as_pattern(shown):
    lines = (re.escape(line.strip()).replace("…", r"\S[^\r\n]*\s") for line in shown.splitlines())
    return "(?s)" + ".*?".join(lines)


def follow(user, steps):
    for language, text in steps:
        if language == "sh":
            output, console = "", None
            for line in text.splitlines():
                command = shlex.split(line, comments=True)
                if line.endswith("# leave it running"):
                    console = user.start(*command)
                else:
                    output += user.run(*command)
        elif language == "text":
            shown = console.expect(as_pattern(text))[0].decode() if console else output
            assert re.search(as_pattern(text), shown), shown
            for pasted in re.findall("dstack project add .*", shown):
                user.run(*shlex.split(pasted))
        else:
            (user.home / text.partition("\n")[0].removeprefix("# ")).write_text(text)


@needs_namespace
def test_the_guide_leads_from_hosts_to_a_training_run_and_a_dev_environment(lab):
    hosts = lab.hosts(2)
    for host in hosts:
        host.add_gpus()
    steps = blocks(
        **{"192.168.1.11": hosts[0].address, "192.168.1.12": hosts[1].address}, ubuntu=hosts[0].user
    )
    assert len(steps) > 10

    with Newcomer(CLIENT_VERSIONS[0]) as user:
        shutil.copy(lab.key.path, user.home / ".ssh/id_ed25519")
        try:
            follow(user, steps)
        finally:
            kill_processes_of(user.home / ".dstackd")
