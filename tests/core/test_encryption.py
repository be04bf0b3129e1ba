import pytest

from dstackd.core.encryption import decrypt, encrypt, key_file, signing_key
from dstackd.core.errors import CannotStart


@pytest.fixture(autouse=True)
def key_in_a_file(settings, tmp_path):
    settings.SECRET_KEYS, settings.DATA_DIR = (), tmp_path / "data"


def test_the_first_use_makes_a_private_key_file_and_leaves_no_draft(settings):
    assert decrypt(encrypt("text")) == "text"
    assert list(settings.DATA_DIR.iterdir()) == [key_file()]
    assert key_file().stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("use", [lambda: encrypt("text"), signing_key], ids=["encrypting", "signing"])
def test_an_empty_key_file_is_never_taken_for_a_key(settings, use):
    settings.DATA_DIR.mkdir()
    key_file().write_text("\n")
    with pytest.raises(CannotStart, match="secret-key is empty"):
        use()
