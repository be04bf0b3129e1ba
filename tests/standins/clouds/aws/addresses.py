"""Elastic IPs. moto keeps them, but the addresses that it invents are never shown."""

from tests.standins.clouds.aws.rules import require
from tests.standins.clouds.aws.volumes import tags_of
from tests.standins.clouds.aws.wire import ask_moto, tag_list

MOST_ADDRESSES = 5  # AWS's default for a region.


class Addresses:
    def allocate_address(self, call):
        self.stop_if_dry(call)
        ec2 = self.ec2(call.region)
        require(len(ec2.addresses) < MOST_ADDRESSES, "AddressLimitExceeded", "The maximum has been reached.")
        return self._describe_address(ec2.allocate_address("vpc", tags=call.tags_for("elastic-ip")))

    def describe_addresses(self, call):
        self.stop_if_dry(call)
        found = [
            it
            for it in self.ec2(call.region).addresses
            if call.selects({"allocation-id": it.id}, tags_of(it))
        ]
        return {"Addresses": [self._describe_address(it) for it in found if self.is_visible(it.id)]}

    def associate_address(self, call):
        self.stop_if_dry(call)
        interface_id = call.params.get("NetworkInterfaceId")
        vm = next((vm for vm in self.machines() if vm.interface_id == interface_id), None)
        require(
            vm, "InvalidNetworkInterfaceID.NotFound", f"No interface '{interface_id}' can take an address"
        )
        require(vm.state == "running", "IncorrectInstanceState", "The instance is not in a valid state.")
        self.disassociate_from(vm)
        return ask_moto(self.account_id, call)

    def release_address(self, call):
        self.stop_if_dry(call)
        (address,) = self.ec2(call.region).address_by_allocation([call.params["AllocationId"]])
        require(not address.association_id, "InvalidIPAddress.InUse", "The address is in use.")
        return ask_moto(self.account_id, call)

    def disassociate_from(self, vm):
        ec2 = self.ec2(vm.region)
        for address in ec2.addresses:
            if address.eni and address.eni.id == vm.interface_id:
                ec2.disassociate_address(association_id=address.association_id)

    def _describe_address(self, address):
        """It has to lead to a test host, so it is that of the machine with the same tags, if there is one."""
        tags = tags_of(address)
        return {
            "AllocationId": address.id,
            "AssociationId": address.association_id,
            "NetworkInterfaceId": address.network_interface_id or None,
            "PublicIp": next((vm.address for vm in self.machines() if vm.tags == tags), None),
            "Tags": tag_list(tags),
        }
