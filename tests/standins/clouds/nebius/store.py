"""Resources and operations, as all of Nebius's services keep them."""

import re
from collections import defaultdict
from datetime import UTC, datetime
from itertools import count

from tests.standins.clouds.nebius.wire import Refusal, invalid, not_found

LONGEST_PAGE = 4  # Fewer than are asked for, as a service may give.


def page_of(items, body, field="items"):
    if not 0 <= (size := int(body.get("page_size", 0))) <= 200:
        raise invalid("page_size", "must be between 1 and 200")
    start = int(body.get("page_token", 0))
    end = start + min(size or LONGEST_PAGE, LONGEST_PAGE)
    return {field: items[start:end], "next_page_token": str(end) if end < len(items) else ""}


def id_of(resource):
    return resource["metadata"]["id"]


class Store:
    def __init__(self):
        self.of = defaultdict(dict)  # By kind and id.
        self.operations = []  # Each with its project's id.
        self._numbers = count(1)

    def add(self, kind, parent_id, name, *, labels=None, spec=None, status=None):
        if not re.fullmatch(r"[-_.a-zA-Z0-9]{1,63}", name):
            raise invalid("metadata.name", "is not a name")
        if twin := self.find(kind, parent_id, name):
            exists = {"resource_id": id_of(twin)}
            raise Refusal("ALREADY_EXISTS", f"{name} already exists", resource_already_exists=exists)
        metadata = {
            "id": f"{kind.lower()}-e00{next(self._numbers):04}",
            "parent_id": parent_id,
            "name": name,
            "labels": labels or {},
            "created_at": datetime.now(UTC).isoformat(),
        }
        resource = {"metadata": metadata, "spec": spec or {}, "status": status or {}}
        self.of[kind][metadata["id"]] = resource
        return resource

    def under(self, kind, parent_id):
        return [it for it in self.of[kind].values() if it["metadata"]["parent_id"] == parent_id]

    def find(self, kind, parent_id, name):
        return next((it for it in self.under(kind, parent_id) if it["metadata"]["name"] == name), None)

    def get(self, kind, resource_id):
        if resource_id not in self.of[kind]:
            raise not_found(resource_id)
        return self.of[kind][resource_id]

    def begin(self, resource, call):
        """Return an operation. It is done once it has a `status`."""
        operation = {
            "id": f"operation-e00{next(self._numbers):04}",
            "resource_id": id_of(resource),
            "created_at": datetime.now(UTC).isoformat(),
            "request": call.packed,
        }
        self.operations.append((resource["metadata"]["parent_id"], operation))
        return operation

    def under_way(self, resource_id):
        mine = (it for _, it in self.operations if it["resource_id"] == resource_id)
        return next((it for it in mine if "status" not in it), None)

    def finish(self, resource_id, refusal=None):
        if operation := self.under_way(resource_id):
            operation["status"] = refusal.status if refusal else {}
