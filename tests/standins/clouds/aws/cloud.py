from collections import Counter
from secrets import randbelow, token_hex

from moto.core.exceptions import ServiceException
from moto.ec2.models import ec2_backends

from backends.protocol import TOKEN_TAG
from tests.standins.clouds.aws import rules, wire
from tests.standins.clouds.aws.account import PUBLIC_IMAGES, Account
from tests.standins.clouds.aws.addresses import Addresses
from tests.standins.clouds.aws.balancers import Balancers
from tests.standins.clouds.aws.instances import Instances
from tests.standins.clouds.aws.volumes import Volumes
from tests.standins.clouds.aws.wire import Call, Refusal
from tests.standins.clouds.base import HttpCloud

_ACTIONS = {
    "RunInstances": "launch",
    "TerminateInstances": "terminate",
    "CreateVolume": "create_volume",
    "AttachVolume": "attach",
    "DetachVolume": "detach",
    "DeleteVolume": "delete_volume",
}
_MOTO_LISTS = {
    "DescribeVpcs": "Vpcs",
    "DescribeSubnets": "Subnets",
    "DescribeRouteTables": "RouteTables",
    "DescribeSecurityGroups": "SecurityGroups",
}
_REFUSALS = {
    "no_capacity": ("InsufficientInstanceCapacity", "We currently do not have sufficient capacity.", 500),
    "quota": ("VcpuLimitExceeded", "You have requested more vCPU capacity than your limit allows.", 400),
    "auth": ("AuthFailure", "AWS was not able to validate the provided access credentials", 401),
    "denied": ("UnauthorizedOperation", "You are not authorized to perform this operation.", 403),
    "throttled": ("RequestLimitExceeded", "Request limit exceeded.", 503),
    "fatal": ("InvalidParameterValue", "A parameter of the request is invalid.", 400),
    "server_error": ("InternalError", "An internal error has occurred.", 500),
}
_OUTSIDE_EC2 = {
    "auth": ("InvalidClientTokenId", "The security token included in the request is invalid.", 403),
    "denied": ("AccessDeniedException", "The user is not authorized to perform this operation.", 400),
    "throttled": ("Throttling", "Rate exceeded", 400),
}


class AwsCloud(Instances, Volumes, Addresses, Balancers, Account, HttpCloud):
    """An account of its own, with two regions enabled and a default VPC in each.

    With `read_lag`, that many reads miss each new thing. With `is_rate_limited`, EC2's default buckets
    hold, and `throttled` counts the calls that they refuse. An operation is served by the method of its name.
    """

    TYPE = "aws"
    REGIONS = ("us-east-1", "us-west-2")
    SMALL, GPU, BIG = "m5.large", "g5.xlarge", "p5.48xlarge"

    def __init__(self, hosts=None, *, read_lag=0, is_rate_limited=False):
        super().__init__(hosts)
        self.account_id = f"{randbelow(10**12):012}"
        self.access_key, self.secret_key = f"AKIA{token_hex(8).upper()}", token_hex(20)
        self.read_lag, self.is_rate_limited, self.throttled = read_lag, is_rate_limited, 0
        self.page_size, self.starts_with_empty_page = 1000, False
        self.received = []  # Each `Call` that was served.
        self.allowed = None  # IAM actions. None: all.
        self.denied = set()  # IAM actions, and whole regions.
        self.instance_types = [self.SMALL, self.GPU, self.BIG, "t3.small", "m5.xlarge", "g5.12xlarge"]
        self.not_offered = set()  # Of (zone, instance type).
        self.instance_profiles = set()
        self.quotas = {}  # vCPUs by (region, quota code). Only reported: a launch does not count them.
        self.forced = []  # The disks that were detached by force.
        self.images = {region: {} for region in self.REGIONS}
        self.groups, self.reservations, self.volume_tokens, self.boot_disks = {}, {}, {}, set()
        self.certificates, self.most_balancers = {}, 50
        self.balancing = {}  # Balancers and target groups, by ARN.
        self._buckets, self._looks = rules.Buckets(), Counter()
        for region in self.REGIONS:
            self._set_up(region)

    def _set_up(self, region):
        ec2 = self.ec2(region)
        for subnet in ec2.describe_subnets():
            if subnet.availability_zone not in self.zones(region):
                ec2.delete_subnet(subnet.id)
        gateway = ec2.create_internet_gateway()
        ec2.attach_internet_gateway(gateway.id, ec2.default_vpc.id)
        ec2.create_route(ec2.describe_route_tables()[0].id, "0.0.0.0/0", gateway_id=gateway.id)
        for image in PUBLIC_IMAGES:
            self.add_image(region, *image)

    def ec2(self, region):
        """moto's state."""
        return ec2_backends[self.account_id][region]

    @property
    def config(self):
        creds = {"type": "access_key", "access_key": self.access_key, "secret_key": self.secret_key}
        return {"type": "aws", "regions": list(self.REGIONS), "creds": creds}

    @property
    def wrong_config(self):
        return self.config | {"creds": self.config["creds"] | {"secret_key": self.secret_key[::-1]}}

    @property
    def environment(self):
        """With `creds: default` it signs in here too, and never with a developer's own files."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @classmethod
    def catalogue(cls):
        kinds = (
            (cls.SMALL, 0.1, "2,8.0,0,,", ""),
            (cls.GPU, 1.0, "4,16.0,1,A10G,24.0", "nvidia"),
            (cls.BIG, 55.0, "192,2048.0,8,H100,80.0", "nvidia"),
        )
        return [
            f"{name},{region},{price * markup * share:.4f},{sizes},{spot},,{vendor},,x86,{{}}"
            for name, price, sizes, vendor in kinds
            for region, markup in zip(cls.REGIONS, (1, 1.1), strict=True)
            for spot, share in ((False, 1), (True, 0.4))
        ]

    def zones(self, region):
        return [f"{region}a", f"{region}b"]

    def action_of(self, request):
        call = wire.read_call(request)
        if call.params.get("DryRun"):
            return "other"
        if call.operation in ("DescribeInstances", "DescribeVolumes", "DescribeAddresses"):
            if len(call.filters) == 1 and next(iter(call.filters)).startswith("tag:"):
                return "list"
            return "find" if call.operation == "DescribeInstances" else "other"
        return _ACTIONS.get(call.operation, "other")

    def serve(self, request):
        call = wire.read_call(request)
        if (
            not wire.is_signed_with(request, self.access_key, self.secret_key)
            or call.region not in self.REGIONS
        ):
            return self.refuse(request, "auth")
        if self.is_rate_limited and call.service == "ec2" and not self._buckets.take(call):
            self.throttled += 1
            return self.refuse(request, "throttled")
        self.received.append(call)
        try:
            self.require_permission(call, call.action)
            if call.params.get("TagSpecifications"):
                self.require_permission(call, "ec2:CreateTags")
            rules.check_common(call)
            return wire.write_answer(
                call, getattr(self, wire.snake_case(call.operation), self._ask_moto)(call)
            )
        except ServiceException as error:
            return wire.write_refusal(call, Refusal(error.code, error.message))
        except Refusal as refusal:
            return wire.write_refusal(call, refusal)

    def _ask_moto(self, call):
        self.stop_if_dry(call)
        result = wire.ask_moto(self.account_id, call)
        if name := _MOTO_LISTS.get(call.operation):
            found = [it for it in result[name] if name != "SecurityGroups" or self.is_visible(it.id)]
            return self.page(call, name, found)
        return result

    def refuse(self, request, how):
        call = wire.read_call(request)
        return wire.write_refusal(call, _refusal(call, how))

    def require_permission(self, call, action):
        is_allowed = self.allowed is None or action in self.allowed
        if call.service != "sts" and (not is_allowed or self.denied & {action, call.region}):
            raise _refusal(call, "denied")

    def stop_if_dry(self, call):
        if call.params.get("DryRun"):
            raise Refusal("DryRunOperation", "Request would have succeeded, but DryRun flag is set.", 412)

    def is_visible(self, name):
        self._looks[name] += 1
        return self._looks[name] > self.read_lag

    def page(self, call, name, items):
        if self.starts_with_empty_page and "NextToken" not in call.params:
            return {name: [], "NextToken": "0"}
        start = int(call.params.get("NextToken", 0))
        end = start + min(self.page_size, call.params.get("MaxResults", self.page_size))
        return {name: items[start:end], "NextToken": str(end) if end < len(items) else None}

    def catch_up(self):
        with self.lock:
            self.finish_detaching()
            self.finish_balancing()
            super().catch_up()

    def end(self, vm, state="gone"):
        with self.lock:
            if state == "gone" and vm.state != "gone":
                self.disassociate_from(vm)
                vm.in_moto.terminate()
            super().end(vm, state)

    def interrupt(self, vm):
        with self.lock:
            vm.reason = "Server.SpotInstanceTermination"
            self.end(vm)

    def run_out_after_accepting(self, vm):
        with self.lock:
            vm.reason = "Server.InsufficientInstanceCapacity"
            self.end(vm)

    def add_machine(self, tags):
        region = self.REGIONS[0]
        with self.lock:
            subnet = self.ec2(region).get_default_subnets()[self.zones(region)[0]]
            params = {
                "ImageId": next(iter(self.images[region])),
                "InstanceType": self.SMALL,
                "ClientToken": tags.get(TOKEN_TAG),
                "BlockDeviceMappings": [
                    {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 100, "DeleteOnTermination": True}}
                ],
                "NetworkInterfaces": [
                    {"DeviceIndex": 0, "SubnetId": subnet.id, "AssociatePublicIpAddress": True}
                ],
            }
            vm = self.start(Call("ec2", region, "RunInstances", params), subnet.availability_zone)
            vm.tags, vm.state = dict(tags), "running"  # With no host behind it, and so with no address.
            return vm

    def add_disk(self, zone, size_gb, tags=None):
        with self.lock:
            volume = self.ec2(zone[:-1]).create_volume(size_gb, zone, volume_type="gp3")
            volume.add_tags(tags or {})
            return volume.id

    def add_address(self, tags):
        """Return the id of an Elastic IP that no request made."""
        with self.lock:
            return self.ec2(self.REGIONS[0]).allocate_address("vpc", tags=tags).id

    def add_reservation(self, zone, instance_type, count, **fields):
        name = f"cr-0{token_hex(8)}"
        self.reservations[name] = {
            "CapacityReservationId": name,
            "AvailabilityZone": zone,
            "InstanceType": instance_type,
            "TotalInstanceCount": count,
            "State": "active",
            "Tenancy": "default",
            "ReservationType": "default",
            **fields,
        }
        return name

    def sources(self, group_ids, port, region=REGIONS[0]):
        """The address ranges and the groups from which members of these security groups take a TCP port."""
        return {
            rule.ip_range.get("CidrIp") or rule.source_group["GroupId"]
            for group_id in group_ids
            for rule in self.ec2(region).get_security_group_from_id(group_id).ingress_rules
            if rule.ip_protocol == "-1" or int(rule.from_port) <= port <= int(rule.to_port)
        }

    def disks(self):
        with self.lock:
            return [
                it for region in self.REGIONS for it in self.ec2(region).volumes if it not in self.boot_disks
            ]

    def placement_groups(self):
        return [name for _, name in list(self.groups)]

    def addresses(self):
        with self.lock:
            return [it.id for region in self.REGIONS for it in self.ec2(region).addresses]


def _refusal(call, how):
    return Refusal(*(_REFUSALS if call.service == "ec2" else _REFUSALS | _OUTSIDE_EC2)[how])
