import gc

from backends.tasks import refresh_backend
from backends.warming import warm_up_backends
from dstackd import celery
from dstackd.core.encryption import decrypt, encrypt
from tests.core.test_nudges import take_messages
from tests.support.clouds import connect, on_every_cloud


def sdk_clients():
    kinds = (type(it) for it in gc.get_objects())
    return sum(kind.__name__ in ("EC2", "InstancesClient") for kind in kinds)


@on_every_cloud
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


def test_a_save_has_a_worker_of_the_slow_queue_warm_up(api, cloud, django_capture_on_commit_callbacks):
    with django_capture_on_commit_callbacks(execute=True):
        account = connect(api, cloud)
    assert ("refresh_backend", str(account.id)) in take_messages(celery.app, "slow")
    refresh_backend.run(str(account.id))
    assert warm_up_backends() is None
