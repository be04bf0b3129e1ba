from collections.abc import Sequence
from typing import Any

from django import forms
from pydantic import ValidationError

from dstackd.core.errors import Refused
from dstackd.core.models import User
from dstackd.core.specs.problems import describe_error
from fleets.admin.keys import PrivateKeyField
from fleets.maintenance import MAX_REASON_LENGTH
from fleets.models import Instance
from fleets.prices import MAX_HOURLY_PRICE
from fleets.specs.ssh import SshHost
from fleets.statuses import Drain

_AS_THE_FLEET = "Empty: as in the fleet's spec."


class AddHostsForm(forms.Form):
    hostnames = forms.CharField(
        label="Hosts", widget=forms.Textarea({"rows": 3}), help_text="Names or addresses, one on each line."
    )
    user = forms.CharField(required=False, help_text=_AS_THE_FLEET)
    port = forms.IntegerField(required=False, min_value=1, max_value=65535, help_text=_AS_THE_FLEET)
    blocks = forms.CharField(required=False, help_text=f"A number, or auto. {_AS_THE_FLEET}")
    internal_ip = forms.CharField(
        label="Internal IP", required=False, help_text="For one host: where the fleet's other hosts reach it."
    )

    def __init__(self, data: Any, actor: User, *, may_borrow_key: bool) -> None:
        super().__init__(data)
        self.fields["ssh_key"] = PrivateKeyField(
            actor,
            label="Private key",
            required=not may_borrow_key,
            help_text="Without a passphrase. It is stored encrypted."
            + " Empty: the fleet's." * may_borrow_key,
        )

    def hosts(self) -> list[SshHost]:
        given = {name: value for name, value in self.cleaned_data.items() if value}
        hostnames = given.pop("hostnames").replace("\ufeff", "").replace(",", " ").split()
        if len(hostnames) > 1 and "internal_ip" in given:
            raise Refused("An internal IP belongs to one host. Add these one by one, or leave it empty.")
        try:
            return [SshHost.model_validate({"hostname": hostname, **given}) for hostname in hostnames]
        except ValidationError as error:
            raise Refused(f"{describe_error(error)}.") from None


class ChooseHostsForm(forms.Form):
    hosts = forms.MultipleChoiceField(widget=forms.CheckboxSelectMultiple)

    def __init__(self, data: Any, instances: Sequence[Instance], *, are_ticked: bool = False) -> None:
        super().__init__(data, initial={"hosts": [str(it.id) for it in instances] if are_ticked else []})
        self._instances = instances
        field: Any = self.fields["hosts"]
        field.choices = [(str(it.id), f" {it.name}: {it.hostname} ({it.status})") for it in instances]

    def chosen(self) -> list[Instance]:
        ids = set(self.cleaned_data["hosts"])
        return [instance for instance in self._instances if str(instance.id) in ids]


class CordonForm(forms.Form):
    reason = forms.CharField(max_length=MAX_REASON_LENGTH, help_text="Everybody who sees the host reads it.")


class DrainForm(CordonForm):
    requeue_all = forms.BooleanField(
        required=False,
        help_text="Also tasks that are not preemptible, and dev environments. They start afresh.",
    )

    def drain(self) -> Drain:
        return Drain.ALL if self.cleaned_data["requeue_all"] else Drain.MOVABLE


class PriceForm(forms.Form):
    price = forms.FloatField(
        min_value=0,
        max_value=MAX_HOURLY_PRICE,
        help_text="In dollars an hour for each whole host, from now on. A job pays for its blocks.",
    )


class FleetPriceForm(PriceForm, ChooseHostsForm):
    field_order = ("price", "hosts")
