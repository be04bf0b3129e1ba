"""What every request to a service goes through, by whichever address it came."""

from runs.proxy.balancing import Delivery
from runs.proxy.callers import Caller
from runs.proxy.connections import Request
from runs.proxy.failures import Failure
from runs.proxy.limits import RateLimiter
from runs.proxy.routes import Route, Routes
from runs.proxy.tokens import Tokens
from runs.proxy.traffic import Traffic


class Front:
    def __init__(self) -> None:
        self.routes, self.traffic = Routes(), Traffic()
        self.tokens = Tokens(self.routes.are_in_use)
        self._limiter = RateLimiter()

    async def admit(self, caller: Caller, route: Route, raw_path: bytes) -> bytes | None:
        """Return the `Authorization` header that the service may see."""
        record, authorization = route.record, caller.headers.get(b"authorization")
        if record.configuration.auth:
            await self.tokens.require_member(authorization or b"", record.project)
        if authorization and (record.configuration.auth or await self.tokens.is_ours(authorization)):
            authorization = None
        if record.gateway_url is not None:
            raise Failure(404, f"Service '{route.name}' is on a gateway, at {record.gateway_url}")
        if record.configuration.rate_limits:
            await self._limiter.admit(route, caller, raw_path)
        return authorization

    def deliver(self, route: Route, request: Request) -> Delivery:
        return Delivery(self.routes, self.traffic, route, request)
