"""Putting a load balancer before a gateway's machine. Each step looks first, and does what is missing."""

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from backends.aws import machines
from backends.aws.api import Api
from backends.aws.balancers import NOT_FOUND, find_balancer, find_target_group, name_for
from backends.aws.failures import Rejected, ignoring, too_early_on
from backends.aws.network import balancer_subnets, find_gateway_network
from backends.aws.security_groups import FOR_BALANCERS, admit, ensure_group
from backends.aws.tags import is_owned, tag_list
from backends.capabilities import BalancerOrder
from backends.errors import Fatal, Throttled
from backends.protocol import Json, MachineState, Ticket

_TLS_POLICY = "ELBSecurityPolicy-TLS13-1-2-2021-06"  # The API's default lacks TLS 1.3, and allows 1.0.
_LONGEST_IDLE = {"Key": "idle_timeout.timeout_seconds", "Value": "4000"}
_HEALTH_CHECK = {
    "HealthCheckPath": "/",
    "Matcher": {"HttpCode": "200-499"},  # A check names no site, so a gateway answers it with 404.
    "HealthCheckIntervalSeconds": 10,
    "HealthyThresholdCount": 2,
}
_TO_HTTPS = {
    "Type": "redirect",
    "RedirectConfig": {"Protocol": "HTTPS", "Port": "443", "StatusCode": "HTTP_301"},
}
# What one call has made, the next may not see yet.
_TOO_EARLY = (*NOT_FOUND, "DuplicateLoadBalancerName", "DuplicateTargetGroupName", "DuplicateListener")


def provide_balancer(
    api: Api, server_id: UUID, order: BalancerOrder, machine: Ticket, tags: Mapping[str, str]
) -> str | None:
    if not machine.request.get("is_behind_balancer") or machine.region != order.region:
        raise Fatal(f"The machine was not launched for a load balancer in {order.region}. Replace it.")
    with too_early_on(*_TOO_EARLY):
        return _Setup(api, server_id, order, machine, tags).advance()


class _Setup:
    def __init__(
        self, api: Api, server_id: UUID, order: BalancerOrder, machine: Ticket, tags: Mapping[str, str]
    ) -> None:
        self._api, self._server_id, self._order, self._machine = api, server_id, order, machine
        self._region, self._name, self._tags = order.region, name_for(server_id, order.token), tag_list(tags)
        self._vpc_id = machine.request["vpc_id"]

    def advance(self) -> str | None:
        api, region = self._api, self._region
        # Look first: the audit takes the security group as a sign that the account may list balancers.
        balancer = self._ours(find_balancer(api, region, self._name))
        group_id = ensure_group(api, self._server_id, region, self._vpc_id, FOR_BALANCERS)
        (machine_group_id,) = self._machine.request["run"]["NetworkInterfaces"][0]["Groups"]
        admit(api, region, machine_group_id, 80, source=group_id)
        balancer = balancer or self._create_balancer(group_id)
        if (state := balancer["State"])["Code"] == "failed":
            reason = state.get("Reason", "no reason given").removesuffix(".")
            raise Fatal(
                f"AWS could not set up the load balancer {self._name}: {reason}. "
                "Delete the gateway, and apply it again."
            )
        targets = self._ours(find_target_group(api, region, self._name)) or self._create_target_group()
        self._listen(balancer["LoadBalancerArn"], targets["TargetGroupArn"])
        if state["Code"] == "provisioning":
            return None
        self._cover_zone(balancer)
        return str(balancer["DNSName"]) if self._lead_to_machine(targets["TargetGroupArn"]) else None

    def _ours(self, found: Json | None) -> Json | None:
        if found and not is_owned(found, self._server_id):
            raise Fatal(f"The load balancer {self._name} has lost this server's tag. Put it back in AWS.")
        if found and found["VpcId"] != self._vpc_id:
            raise Fatal(
                f"The load balancer {self._name} is in {found['VpcId']}, and its machine in {self._vpc_id}. "
                "Delete the gateway, and apply it again."
            )
        return found

    def _create_balancer(self, group_id: str) -> Json:
        try:
            answer = self._call(
                "elasticloadbalancing:CreateLoadBalancer",
                Name=self._name,
                Type="application",
                Scheme="internet-facing" if self._order.is_public else "internal",
                Subnets=self._subnets(),
                SecurityGroups=[group_id],
                Tags=self._tags,
            )
        except Rejected as error:
            if error.code in ("InvalidSecurityGroup", "SubnetNotFound"):  # Too new, or deleted since.
                self._api.memo.clear()
                raise Throttled(str(error)) from None
            raise
        return dict(answer["LoadBalancers"][0])

    def _create_target_group(self) -> Json:
        answer = self._call(
            "elasticloadbalancing:CreateTargetGroup",
            Name=self._name,
            TargetType="instance",
            Protocol="HTTP",
            Port=80,
            VpcId=self._vpc_id,
            Tags=self._tags,
            **_HEALTH_CHECK,
        )
        return dict(answer["TargetGroups"][0])

    def _listen(self, balancer_arn: str, targets_arn: str) -> None:
        ours = {"LoadBalancerArn": balancer_arn}
        found = self._api.items(self._region, "elasticloadbalancing:DescribeListeners", "Listeners", **ours)
        listeners = {it["Port"]: it for it in found}
        certificates = [{"CertificateArn": self._order.certificate}]
        if (secure := listeners.get(443)) is None:
            # Before the listener, whose presence then shows that it is done.
            self._call(
                "elasticloadbalancing:ModifyLoadBalancerAttributes", Attributes=[_LONGEST_IDLE], **ours
            )
            forward = {"Type": "forward", "TargetGroupArn": targets_arn}
            self._add_listener(
                "HTTPS", 443, forward, SslPolicy=_TLS_POLICY, Certificates=certificates, **ours
            )
        elif all(it["CertificateArn"] != self._order.certificate for it in secure.get("Certificates", ())):
            arn = secure["ListenerArn"]
            self._call("elasticloadbalancing:ModifyListener", ListenerArn=arn, Certificates=certificates)
        if 80 not in listeners:
            self._add_listener("HTTP", 80, _TO_HTTPS, **ours)

    def _add_listener(self, protocol: str, port: int, action: Json, **params: Any) -> None:
        params |= {"Protocol": protocol, "Port": port, "DefaultActions": [action], "Tags": self._tags}
        self._call("elasticloadbalancing:CreateListener", **params)

    def _cover_zone(self, balancer: Json) -> None:
        """A target in a zone where the balancer has no subnet gets no requests."""
        subnets = {it["ZoneName"]: it["SubnetId"] for it in balancer["AvailabilityZones"]}
        if self._machine.zone not in subnets:
            arn, wanted = balancer["LoadBalancerArn"], [*subnets.values(), self._subnets()[0]]
            self._call("elasticloadbalancing:SetSubnets", LoadBalancerArn=arn, Subnets=wanted)

    def _subnets(self) -> list[str]:
        network = find_gateway_network(self._api, self._region, is_public=self._order.is_public)
        if network.vpc_id != self._vpc_id:
            raise Fatal(
                f"The backend no longer uses {self._vpc_id}, where the gateway's machine is. Replace it."
            )
        return balancer_subnets(network, self._machine.zone)

    def _lead_to_machine(self, arn: str) -> bool:
        """Its health is not awaited, as nginx may be set up later."""
        machine = machines.find(self._api, self._server_id, self._machine)
        if machine is None or machine.state is not MachineState.RUNNING:  # AWS takes no other.
            return False
        health = self._call("elasticloadbalancing:DescribeTargetHealth", TargetGroupArn=arn)
        targets = {
            it["Target"]["Id"]: it["Target"]
            for it in health["TargetHealthDescriptions"]
            if not it["TargetHealth"]["State"].endswith("draining")
        }
        if targets.pop(machine.id, None) is None:
            with too_early_on("InvalidTarget"):
                self._call(
                    "elasticloadbalancing:RegisterTargets", TargetGroupArn=arn, Targets=[{"Id": machine.id}]
                )
        for target in targets.values():
            with ignoring("InvalidTarget"):
                self._call("elasticloadbalancing:DeregisterTargets", TargetGroupArn=arn, Targets=[target])
        return True

    def _call(self, action: str, **params: Any) -> Json:
        return self._api.call(self._region, action, **params)
