"""Another package's backend, as its installer would leave it on the path. It has offers, and no machines."""

from backends.errors import NoCapacity, NotAllowed
from backends.offers import Listing, Offer
from backends.protocol import Backend, BackendConfig, Finding, Inventory, Survey
from dstackd.core.specs.base import Spec


class Creds(Spec):
    type: str
    api_key: str


class ToyConfig(BackendConfig):
    creds: Creds


class ToyBackend(Backend):
    CONFIG = ToyConfig

    def check(self):
        if self.config.creds.api_key != "the-right-key":
            raise NotAllowed("The toy cloud knows no such key.")
        return "toy-account"

    def diagnose(self):
        try:
            yield Finding("credentials", True, f"Signed in to {self.check()}.")
        except NotAllowed as error:
            yield Finding("credentials", False, str(error))

    def check_tags(self, tags):
        pass

    def survey(self, rows):
        kind = self.config.type
        return Survey(
            [Listing(Offer(kind, it.location, it.instance_type, it.hardware, it.price)) for it in rows]
        )

    def prepare(self, order):
        raise NoCapacity("The toy cloud has no machines.")

    launch = prepare

    def find(self, ticket):
        return None

    terminate = remove = find

    def inventory(self):
        return Inventory([])
