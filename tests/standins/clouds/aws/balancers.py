"""Application load balancers and ACM's certificates. They pass no traffic, and their names lead nowhere."""

import re
from dataclasses import dataclass, field
from secrets import token_hex
from uuid import uuid4

from tests.standins.clouds.aws.rules import require
from tests.standins.clouds.aws.wire import tag_list

_NAME = re.compile(r"(?!internal-)[a-zA-Z0-9]([-a-zA-Z0-9]{0,30}[a-zA-Z0-9])?")


@dataclass
class Thing:
    arn: str
    region: str
    request: dict  # The parameters of the call that made it, without its tags.
    tags: dict

    @property
    def name(self):
        return self.request["Name"]


@dataclass
class TargetGroup(Thing):
    targets: dict = field(default_factory=dict)  # The state of each machine, by its id.


@dataclass
class Balancer(Thing):
    vpc_id: str = ""
    subnets: dict = field(default_factory=dict)  # By zone.
    state: str = "provisioning"
    attributes: dict = field(default_factory=dict)
    listeners: dict = field(default_factory=dict)  # By port.
    target_group: TargetGroup | None = None  # Where a listener forwards to.

    @property
    def hostname(self):
        return f"{self.name}.{self.region}.elb.invalid"

    @property
    def certificate(self):
        return self.listeners[443].request["Certificates"][0]["CertificateArn"]

    @property
    def machine_ids(self):
        """Those that get its requests."""
        targets = self.target_group.targets if self.target_group else {}
        return [machine_id for machine_id, state in targets.items() if state != "draining"]


class Balancers:
    """While the cloud is slow, a balancer provisions, a target drains, and a deleted balancer holds on."""

    def add_certificate(self, region, domain, status="ISSUED"):
        """Return the ARN of one for `*.domain`."""
        arn = f"arn:aws:acm:{region}:{self.account_id}:certificate/{uuid4()}"
        name = f"*.{domain.removeprefix('*.')}"
        self.certificates[region, arn] = {
            "DomainName": name,
            "SubjectAlternativeNames": [name],
            "Status": status,
        }
        return arn

    def balancers(self):
        """Those that are billed."""
        return [it for it in self._things(Balancer) if it.state != "deleted"]

    def target_groups(self):
        return self._things(TargetGroup)

    def finish_balancing(self):
        for balancer in self._things(Balancer):
            if balancer.state == "provisioning":
                balancer.state = "active"
            elif balancer.state == "deleted":
                del self.balancing[balancer.arn]
        for group in self.target_groups():
            group.targets = {it: state for it, state in group.targets.items() if state != "draining"}

    def describe_certificate(self, call):
        found = self.certificates.get((call.region, call.params["CertificateArn"]))
        require(found, "ResourceNotFoundException", "Could not find the certificate.")
        return {"Certificate": found}

    def create_load_balancer(self, call):
        vpc_id, subnets = self._read_subnets(call)
        for group_id in call.params["SecurityGroups"]:
            group = self.ec2(call.region).get_security_group_from_id(group_id)
            require(group and group.vpc_id == vpc_id, "InvalidSecurityGroup", "A security group is invalid")
        require(len(self.balancers()) < self.most_balancers, "TooManyLoadBalancers", "The quota is reached")
        made = self._create(call, Balancer, self.balancers(), "LoadBalancer", vpc_id=vpc_id, subnets=subnets)
        return {"LoadBalancers": [_describe_balancer(made)]}

    def describe_load_balancers(self, call):
        found = self._select(call, self.balancers(), "LoadBalancerNotFound")
        return self._marked_page(call, "LoadBalancers", [_describe_balancer(it) for it in found])

    def set_subnets(self, call):
        balancer, (vpc_id, subnets) = self._balancer(call), self._read_subnets(call)
        require(vpc_id == balancer.vpc_id, "InvalidConfigurationRequest", "The subnets are in another VPC")
        balancer.subnets = subnets
        return {}

    def modify_load_balancer_attributes(self, call):
        attributes = {it["Key"]: it["Value"] for it in call.params["Attributes"]}
        require(1 <= int(attributes["idle_timeout.timeout_seconds"]) <= 4000, "ValidationError", "Too long")
        self._balancer(call).attributes |= attributes
        return {}

    def delete_load_balancer(self, call):
        if balancer := self.balancing.get(call.params["LoadBalancerArn"]):
            is_protected = balancer.attributes.get("deletion_protection.enabled") == "true"
            require(not is_protected, "OperationNotPermitted", "Deletion protection is enabled")
            balancer.state = "deleted"
        return {}

    def create_listener(self, call):
        balancer, (request, tags) = self._balancer(call), self._read_tagged(call)
        (action,), port = request["DefaultActions"], request["Port"]
        if (earlier := balancer.listeners.get(port)) is not None:
            require(earlier.request == request, "DuplicateListener", "A listener exists on this port")
            return {}
        if request["Protocol"] == "HTTPS":
            self._check_certificates(call)
        if action["Type"] == "forward":
            group = self._target_group(action)
            require(group.request["VpcId"] == balancer.vpc_id, "InvalidConfigurationRequest", "Another VPC")
            balancer.target_group = group
        balancer.listeners[port] = Thing(f"{balancer.arn}/{port}", call.region, request, tags)
        return {}

    def describe_listeners(self, call):
        found = [it.request | {"ListenerArn": it.arn} for it in self._balancer(call).listeners.values()]
        return self._marked_page(call, "Listeners", found)

    def modify_listener(self, call):
        listeners = {it.arn: it for balancer in self.balancers() for it in balancer.listeners.values()}
        require(call.params["ListenerArn"] in listeners, "ListenerNotFound", "No such listener")
        self._check_certificates(call)
        listeners[call.params["ListenerArn"]].request["Certificates"] = call.params["Certificates"]
        return {}

    def create_target_group(self, call):
        codes = map(int, re.split("[-,]", call.params.get("Matcher", {}).get("HttpCode", "200")))
        require(all(200 <= code <= 499 for code in codes), "ValidationError", "Codes are from 200 to 499")
        made = self._create(call, TargetGroup, self.target_groups(), "TargetGroup")
        return {"TargetGroups": [self._describe_target_group(made)]}

    def describe_target_groups(self, call):
        found = self._select(call, self.target_groups(), "TargetGroupNotFound")
        return self._marked_page(call, "TargetGroups", [self._describe_target_group(it) for it in found])

    def delete_target_group(self, call):
        if group := self.balancing.get(call.params["TargetGroupArn"]):
            is_used = any(it.target_group is group for it in self._things(Balancer))
            require(not is_used, "ResourceInUse", "The target group is in use by a listener or a rule")
            del self.balancing[group.arn]
        return {}

    def register_targets(self, call):
        group, running = (
            self._target_group(call.params),
            {it.id: it for it in self.vms if it.state == "running"},
        )
        for target in call.params["Targets"]:
            vm = running.get(target["Id"])
            is_valid = vm and vm.in_moto.vpc_id == group.request["VpcId"]
            require(is_valid, "InvalidTarget", "The target is not running in the target group's VPC")
            group.targets[vm.id] = "initial"
        return {}

    def deregister_targets(self, call):
        group = self._target_group(call.params)
        group.targets |= {it["Id"]: "draining" for it in call.params["Targets"] if it["Id"] in group.targets}
        return {}

    def describe_target_health(self, call):
        found = [
            {"Target": {"Id": machine_id, "Port": 80}, "TargetHealth": {"State": state}}
            for machine_id, state in self._target_group(call.params).targets.items()
        ]
        return {"TargetHealthDescriptions": found}

    def describe_tags(self, call):
        things = {it.arn: it for it in (*self.balancers(), *self.target_groups())}
        arns = call.params["ResourceArns"]
        for arn in set(arns) - things.keys():
            require(False, "TargetGroupNotFound" if ":targetgroup/" in arn else "LoadBalancerNotFound", arn)
        return {"TagDescriptions": [{"ResourceArn": it, "Tags": tag_list(things[it].tags)} for it in arns]}

    def _things(self, kind):
        with self.lock:
            return [it for it in self.balancing.values() if isinstance(it, kind)]

    def _create(self, call, kind, others, word, **fields):
        """The same settings give the same one."""
        request, tags = self._read_tagged(call)
        require(_NAME.fullmatch(name := request["Name"]), "ValidationError", "The name is invalid")
        for other in others:
            if (other.region, other.name) == (call.region, name):
                require(other.request == request, f"Duplicate{word}Name", "It exists, with other settings")
                return other
        path = f"{word.lower()}/{name}/{token_hex(8)}"
        arn = f"arn:aws:elasticloadbalancing:{call.region}:{self.account_id}:{path}"
        self.balancing[arn] = kind(arn, call.region, request, tags, **fields)
        return self.balancing[arn]

    def _read_tagged(self, call):
        request = dict(call.params)
        if tags := {it["Key"]: it.get("Value", "") for it in request.pop("Tags", ())}:
            self.require_permission(call, "elasticloadbalancing:AddTags")
        require(len(tags) <= 50, "TooManyTags", "A resource has at most 50 tags")
        return request, tags

    def _read_subnets(self, call):
        known, wanted = {it.id: it for it in self.ec2(call.region).describe_subnets()}, call.params["Subnets"]
        require(known.keys() >= set(wanted), "SubnetNotFound", "A subnet does not exist")
        subnets, vpc_ids = (
            {known[it].availability_zone: it for it in wanted},
            {known[it].vpc_id for it in wanted},
        )
        require(len(wanted) >= 2, "ValidationError", "At least two subnets in two zones must be specified")
        is_valid = len(subnets) == len(wanted) and len(vpc_ids) == 1
        require(is_valid, "InvalidConfigurationRequest", "Subnets are of one VPC, and one for each zone")
        return vpc_ids.pop(), subnets

    def _check_certificates(self, call):
        require(
            len(named := call.params.get("Certificates", ())) == 1, "ValidationError", "Name one certificate"
        )
        found = self.certificates.get((call.region, named[0]["CertificateArn"]), {})
        require(found.get("Status") == "ISSUED", "CertificateNotFound", "The certificate was not found")

    def _select(self, call, things, code):
        names = call.params.get("Names")
        here = (it for it in things if it.region == call.region and (not names or it.name in names))
        found = [it for it in here if self.is_visible(it.arn)]
        require(found or not names, code, "One or more were not found")
        return found

    def _marked_page(self, call, name, items):
        start = int(call.params.get("Marker", 0))
        end = start + min(self.page_size, 400)
        return {name: items[start:end], "NextMarker": str(end) if end < len(items) else None}

    def _balancer(self, call):
        found = self.balancing.get(call.params["LoadBalancerArn"])
        require(found and found.state != "deleted", "LoadBalancerNotFound", "No such load balancer")
        return found

    def _target_group(self, params):
        require(params["TargetGroupArn"] in self.balancing, "TargetGroupNotFound", "No such target group")
        return self.balancing[params["TargetGroupArn"]]

    def _describe_target_group(self, group):
        return {
            "TargetGroupArn": group.arn,
            "TargetGroupName": group.name,
            "VpcId": group.request["VpcId"],
            "LoadBalancerArns": [it.arn for it in self.balancers() if it.target_group is group],
        }


def _describe_balancer(balancer):
    return {
        "LoadBalancerArn": balancer.arn,
        "LoadBalancerName": balancer.name,
        "DNSName": balancer.hostname,
        "Scheme": balancer.request["Scheme"],
        "VpcId": balancer.vpc_id,
        "State": {"Code": balancer.state},
        "AvailabilityZones": [{"ZoneName": zone, "SubnetId": it} for zone, it in balancer.subnets.items()],
    }
