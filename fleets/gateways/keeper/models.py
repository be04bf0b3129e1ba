"""The OpenAI-compatible endpoint, for all models under one domain."""

import asyncio
import json
from collections.abc import Iterable
from urllib.parse import quote

from .messages import Answer, Head
from .pools import Pool
from .protocol import Model, Site


async def route(head: Head, reader: asyncio.StreamReader, pools: Iterable[Pool], project: str) -> bytes:
    """Return the request as the model's service is to get it. Raises `Answer`."""
    domain = head.get("Host").partition(".")[2]
    models: dict[str, tuple[Site, Model]] = {}
    # Of several with one name, the latest that is ready has it. The plan has the oldest first.
    for site in (pool.site for pool in sorted(pools, key=lambda pool: pool.is_ready)):
        if site["model"] is not None and site["domain"] == domain:
            models[site["model"]["name"]] = (site, site["model"])
    request = (head.method, head.target.partition("?")[0].removeprefix("/v1"))
    if request == ("GET", "/models"):
        listed = [
            {"id": name, "object": "model", "created": model["created"], "owned_by": project}
            for name, (_, model) in models.items()
        ]
        raise Answer(200, {"object": "list", "data": listed})
    if request != ("POST", "/chat/completions"):
        raise Answer(404, "The model endpoint has `GET /models` and `POST /chat/completions`.")
    body = await reader.readexactly(int(head.get("Content-Length") or 0))
    if (name := _model_name(body)) not in models:
        raise Answer(404, f"There is no model {name[:200]!r} here. `GET /models` lists them.")
    site, model = models[name]
    head.target = quote(f"/{model['prefix'].strip('/')}".rstrip("/"), safe="/%") + "/chat/completions"
    head.remove("Host")
    head.headers.append(("Host", f"{site['name']}.{site['domain']}"))
    return bytes(head) + body


def _model_name(body: bytes) -> str:
    try:
        name = json.loads(body)["model"]
    except (ValueError, RecursionError, LookupError, TypeError):
        name = None
    if not isinstance(name, str):
        raise Answer(400, "Send a JSON object whose `model` is the name of a model.")
    return name
