import pytest

from fleets.agent.docker.engine import Engine, EngineAway
from fleets.agent.docker.images import obtain_image
from fleets.agent.docker.reference import parse_reference
from tests.standins.docker_engine.registry import LOGIN, PRIVATE_IMAGE

HUB = "https://index.docker.io/v1/"
DIGEST = "sha256:" + "ab" * 32
REFERENCES = {
    "ubuntu": ("ubuntu", "latest", HUB),
    "team/trainer:1.2": ("team/trainer", "1.2", HUB),
    "docker.io/team/trainer": ("docker.io/team/trainer", "latest", HUB),
    "localhost/trainer": ("localhost/trainer", "latest", "localhost"),
    "registry:5000/trainer": ("registry:5000/trainer", "latest", "registry:5000"),
    f"nvcr.io/nvidia/pytorch:24.01@{DIGEST}": ("nvcr.io/nvidia/pytorch", DIGEST, "nvcr.io"),
}


@pytest.mark.parametrize(("image", "parts"), REFERENCES.items())
def test_an_image_s_name_is_split_as_docker_does(image, parts):
    assert parse_reference(image) == parts


def test_a_missing_or_misspelt_image_is_named_with_the_cause(docker):
    message = docker.failure(image="busybox:missing")
    assert message.startswith("Cannot pull the image 'busybox:missing': ")
    assert "not found" in message
    assert "invalid reference format" in docker.failure(image="Busy Box")


def test_a_pull_that_fails_gives_its_own_error(stand_in):
    assert "pull access denied for nobody/nothing" in stand_in.failure(image="nobody/nothing")
    assert stand_in.failure(image="test/disk-full").endswith("libtorch.so: no space left on device.")
    assert "port is already allocated" in stand_in.failure("ports_taken", image="test/ports-taken")


def test_a_pull_that_only_repeats_itself_is_given_up(shared_stand_in, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", shared_stand_in.docker_host)
    with pytest.raises(EngineAway, match="has stalled"):
        obtain_image(Engine(seconds=0.3), parse_reference("test/slow"), None, on_pull=lambda: None)


def test_a_login_reaches_the_registry_and_nothing_else(stand_in):
    assert "no basic auth credentials" in stand_in.failure(image=PRIVATE_IMAGE)
    assert "incorrect username" in stand_in.failure(image=PRIVATE_IMAGE, login=LOGIN | {"password": "guess"})
    # This registry's answer has the password in it, and a NUL.
    assert stand_in.failure(image="test/indiscreet", login=LOGIN).endswith("denied: *** has expired.")

    job_id = stand_in.hold(image=PRIVATE_IMAGE, login=LOGIN)

    files = [path.read_text() for path in stand_in.host.state_dir.rglob("*") if path.is_file()]
    assert LOGIN["password"] not in "".join([*files, str(stand_in.engine.inspect(job_id))])


def test_only_latest_is_pulled_again_and_the_host_s_copy_does_if_that_fails(alone):
    def is_pulled(image):
        job_id = alone.hold(image=image)
        return (alone.host.folder(job_id) / "pulling").exists()

    images = ("busybox:1", f"busybox@{DIGEST}", "busybox")
    assert [is_pulled(image) for image in images] == [True, True, True]
    alone.engine.take_registry_down()
    assert [is_pulled(image) for image in images] == [False, False, True]
    assert "i/o timeout" in alone.failure(image="busybox:2")


def test_a_pull_ends_at_a_stop_and_outlives_the_agent(alone):
    stopped, patient = (alone.start("echo ran", image="test/slow") for _ in range(2))
    alone.link.wait_for("pulling", stopped)

    alone.link.desire(stopped, "stop")
    ended = alone.link.ended(stopped)
    assert (ended["ending"], ended["started"], alone.containers()) == ("stopped", False, [])

    alone.reconnect()
    alone.link.wait_for("pulling", patient)
    alone.engine.let_pulls_finish()
    assert (alone.link.ended(patient)["exit_status"], alone.link.output[patient]) == (0, b"ran\n")
