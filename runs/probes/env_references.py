"""`${{ env.NAME }}` in probes. The client fills those in, so a file that comes without it needs this."""

from dstackd.core.specs.base import Spec
from dstackd.core.specs.unions import problem_at
from runs.interpolation import fill, references
from runs.specs.probes import MAX_PROBE_TEXT, Probes
from runs.specs.service import ServiceConfiguration

_TOO_LONG = MAX_PROBE_TEXT + 1  # Texts are cut here. Many references to a long value could fill the memory.


class _Filled(Spec):
    probes: Probes


def with_probes_filled(service: ServiceConfiguration) -> ServiceConfiguration:
    """Raises pydantic's `ValidationError` if a name is unknown, or its value makes a probe invalid."""
    if not service.probes:
        return service
    values = {f"env.{name}": it[:_TOO_LONG] for name, it in service.env.items() if isinstance(it, str)}

    def filled(text: str) -> str:
        for reference in references(text):
            if reference.startswith("env.") and reference.removeprefix("env.") not in service.env:
                raise problem_at("probes", f"`{reference}` is not in `env`. Add it there")
        return fill(text, values)[:_TOO_LONG]

    probes = [
        dict(probe)
        | {
            "url": probe.url and filled(probe.url),
            "body": probe.body and filled(probe.body),
            "headers": [{"name": header.name, "value": filled(header.value)} for header in probe.headers],
        }
        for probe in service.probes
    ]
    return service.model_copy(update={"probes": _Filled.model_validate({"probes": probes}).probes})
