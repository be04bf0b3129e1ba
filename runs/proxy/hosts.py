from django.conf import settings


def is_services_host(host_header: bytes) -> bool:
    """At any port, since cookies know none."""
    name = settings.SERVICES_HOST
    return name is not None and host_header.partition(b":")[0].lower().rstrip(b".") == name.encode()
