from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from uuid import uuid4

from tests.standins.clouds.gcp.wire import ROOT, not_found, page

NO_CAPACITY = (503, "ZONE_RESOURCE_POOL_EXHAUSTED", "The zone does not have enough resources available.")
OVER_QUOTA = (403, "QUOTA_EXCEEDED", "Quota 'CPUS' exceeded. Limit: 0.0 in this region.")
INTERNAL_ERROR = (503, "INTERNAL_ERROR", "Internal error. Please try again or contact Google Support.")
_PACIFIC = timezone(timedelta(hours=-8))


@dataclass
class Operation:
    kind: str
    target: str  # Its path.
    request_id: str | None = None
    is_done: Callable = lambda: True
    error: tuple | None = None  # The status, the code and the message.
    name: str = field(default_factory=lambda: f"operation-{uuid4().hex}")
    at: str = field(default_factory=lambda: datetime.now(_PACIFIC).isoformat())

    @property
    def scope(self):
        """Such as "projects/P/zones/Z" or "projects/P/global"."""
        return self.target.rsplit("/", 2)[0]

    def describe(self, *, is_new=False):
        """A new one never shows its outcome."""
        is_done = not is_new and self.is_done()
        described = {
            "name": self.name,
            "operationType": self.kind,
            "targetLink": ROOT + self.target,
            "status": "DONE" if is_done else "RUNNING",
            "insertTime": self.at,
        }
        if (level := self.scope.split("/")[2]) != "global":
            described[level.removesuffix("s")] = ROOT + self.scope
        if self.request_id:
            described["clientOperationId"] = self.request_id
        if is_done and self.error:
            status, code, message = self.error
            described |= {
                "httpErrorStatusCode": status,
                "error": {"errors": [{"code": code, "message": message}]},
            }
        return described


class Operations:
    """A part of `GcpCloud`."""

    def begin(self, call, target, **fields):
        operation = Operation(call.name.partition(".")[2], target, call.query.get("requestId"), **fields)
        self.operations.append(operation)
        return operation

    def zone_operations_list(self, call):
        here = [it for it in self.operations if it.scope == self.scope_of(call)]
        return page(
            [it.describe() for it in sorted(here, key=lambda it: it.name)], call.query, self.page_size
        )

    def _wait(self, call):
        for operation in self.operations:
            if (operation.scope, operation.name) == (self.scope_of(call), call.place["operation"]):
                return operation.describe()
        raise not_found(call.place["operation"])

    zone_operations_wait = region_operations_wait = global_operations_wait = _wait
