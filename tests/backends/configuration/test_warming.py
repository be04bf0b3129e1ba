import gc

from backends.warming import warm_up_backends
from dstackd.core.encryption import decrypt, encrypt
from tests.support.clouds import connect, on_every_cloud

pytestmark = on_every_cloud


def sdk_clients():
    kinds = (type(it) for it in gc.get_objects())
    return sum(kind.__name__ in ("EC2", "InstancesClient") for kind in kinds)


def test_a_new_backend_gets_its_clients_once_and_its_provider_is_not_called(api, cloud):
    assert warm_up_backends() is None
    account = connect(api, cloud)
    account.encrypted_config = encrypt(decrypt(account.encrypted_config))  # As when another process saves it.
    account.save()
    calls = len(cloud.calls)
    gc.collect()
    before = sdk_clients()

    warm_up_backends().result(60)

    assert (sdk_clients() > before, len(cloud.calls)) == (True, calls)
    assert warm_up_backends() is None
