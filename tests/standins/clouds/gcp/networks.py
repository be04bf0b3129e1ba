from tests.standins.clouds.gcp.wire import ROOT, exists, not_found, page, require


class Networks:
    """A part of `GcpCloud`."""

    def add_subnet(self, vpc, region, name, *, project=None, **fields):
        project = project or self.project
        path = f"projects/{project}/regions/{region}/subnetworks/{name}"
        network = f"{ROOT}projects/{project}/global/networks/{vpc}"
        self.subnets[path] = {"subnetwork": ROOT + path, "network": network, "purpose": "PRIVATE", **fields}
        return path

    def add_nat(self, vpc, region, *, only=()):
        nat = {
            "sourceSubnetworkIpRangesToNat": "LIST_OF_SUBNETWORKS"
            if only
            else "ALL_SUBNETWORKS_ALL_IP_RANGES"
        }
        self.routers.append(
            {
                "network": f"{ROOT}projects/{self.project}/global/networks/{vpc}",
                "region": f"{ROOT}projects/{self.project}/regions/{region}",
                "nats": [nat | {"subnetworks": [{"name": ROOT + path} for path in only]}],
            }
        )

    def subnetworks_list_usable(self, call):
        here = [it for path, it in self.subnets.items() if path.split("/")[1] == call.place["project"]]
        return page(here, call.query, self.page_size)

    def routers_aggregated_list(self, call):
        here = [it for it in self.routers if f"/{call.place['project']}/" in it["network"]]
        return self.aggregated(call, here)

    def firewalls_get(self, call):
        if (path := f"{self.scope_of(call)}/firewalls/{call.place['firewall']}") not in self.firewalls:
            raise not_found(path)
        return self.firewalls[path]

    def firewalls_insert(self, call):
        body, path = call.body, f"{self.scope_of(call)}/firewalls/{call.body['name']}"
        if path in self.firewalls:
            raise exists(path)
        if all(it["network"] != ROOT + body["network"] for it in self.subnets.values()):
            raise not_found(body["network"])
        require(
            body["network"].startswith(self.scope_of(call)), "resource.network", "it is another project's"
        )
        require(all("IPProtocol" in it for it in body["allowed"]), "resource.allowed", "it has no protocol")
        if not (error := self.doom(call)):
            self.firewalls[path] = body
        return self.begin(call, path, error=error)

    def check_subnet(self, interface, region):
        field, path = "resource.networkInterfaces.subnetwork", interface.get("subnetwork", "")
        subnet = self.subnets.get(path)
        require(subnet and f"/regions/{region}/" in path, field, f"there is no such subnet in {region}")
        require(subnet["network"] == ROOT + interface["network"], field, "it is in another network")
        require(subnet["purpose"] == "PRIVATE", field, "it is not for instances")
