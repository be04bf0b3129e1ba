"""Reservations and placement policies."""

from tests.standins.clouds.gcp.wire import ROOT, exists, in_use, last, not_found, region_of, require


class Capacity:
    """A part of `GcpCloud`."""

    def add_reservation(self, zone, instance_type, count, *, project=None, machine=None, **fields):
        name = f"reserved-{len(self.reservations)}"
        path = f"projects/{project or self.project}/reservations/{name}"
        key = path if project else name
        properties = {"machineType": instance_type, **(machine or {})}
        self.reservations[key] = {
            "name": name,
            "zone": f"{ROOT}projects/{project or self.project}/zones/{zone}",
            "status": "READY",
            "specificReservationRequired": True,
            "specificReservation": {
                "count": str(count),
                "assuredCount": str(count),
                "instanceProperties": properties,
            },
            **fields,
        }
        return key

    def reservations_aggregated_list(self, call):
        described = [
            it | {"specificReservation": it["specificReservation"] | {"inUseCount": str(self._used(key))}}
            for key, it in self.reservations.items()
            if f"/projects/{call.place['project']}/" in it["zone"]
        ]
        return self.aggregated(call, described)

    def reservation_for(self, body, zone):
        affinity, field = body.get("reservationAffinity", {}), "resource.reservationAffinity"
        model = body.get("scheduling", {}).get("provisioningModel", "STANDARD")
        if affinity.get("consumeReservationType") != "SPECIFIC_RESERVATION":
            require(model != "RESERVATION_BOUND", field, "it must name a reservation")
            return None
        require(affinity["key"] == "compute.googleapis.com/reservation-name", field, "the key is wrong")
        key = affinity["values"][0].removeprefix(f"projects/{self.project}/reservations/")
        reservation = self.reservations.get(key)
        require(reservation and last(reservation["zone"]) == zone, field, f"there is no such one in {zone}")
        require(reservation["specificReservationRequired"], field, "it cannot be targeted")
        is_dense = reservation.get("deploymentType") == "DENSE"
        require(model == ("RESERVATION_BOUND" if is_dense else "STANDARD"), field, "the model does not fit")
        reserved = reservation["specificReservation"]["instanceProperties"]
        policies = [link.removeprefix(ROOT) for link in reservation.get("resourcePolicies", {}).values()]
        fits = (
            reserved["machineType"] == last(body["machineType"])
            and reserved.get("minCpuPlatform") == body.get("minCpuPlatform")
            and len(reserved.get("localSsds", ())) == sum(it.get("type") == "SCRATCH" for it in body["disks"])
            and policies == body.get("resourcePolicies", [])
        )
        require(fits, field, "the instance does not match it")
        return key

    def has_room(self, key):
        return self._used(key) < int(self.reservations[key]["specificReservation"]["count"])

    def resource_policies_insert(self, call):
        path = f"{self.scope_of(call)}/resourcePolicies/{call.body['name']}"
        if path in self.policies:
            raise exists(path)
        require(call.body.get("groupPlacementPolicy"), "resource", "it has no policy")
        if not (error := self.doom(call)):
            self.policies[path] = call.body | {"status": "READY"}
        return self.begin(call, path, error=error)

    def resource_policies_get(self, call):
        return self.policies[self._policy_path(call)]

    def resource_policies_delete(self, call):
        path = self._policy_path(call)
        for vm in self.machines():
            if (vm.region, vm.placement_group) == (call.place["region"], last(path)):
                raise in_use(path, vm.id)
        if not (error := self.doom(call)):
            del self.policies[path]
        return self.begin(call, path, error=error)

    def policy_for(self, body, zone, kind):
        for path in body.get("resourcePolicies", ()):
            if path not in self.policies or f"/regions/{region_of(zone)}/" not in path:
                raise not_found(path)
            require(kind.can_be_collocated, "resource.resourcePolicies", "the machine type takes none")
            return last(path)
        return None

    def placement_groups(self):
        return [last(path) for path in self.policies]

    def _policy_path(self, call):
        if (
            path := f"{self.scope_of(call)}/resourcePolicies/{call.place['resourcePolicy']}"
        ) not in self.policies:
            raise not_found(path)
        return path

    def _used(self, key):
        return sum(vm.reservation == key for vm in self.machines())
