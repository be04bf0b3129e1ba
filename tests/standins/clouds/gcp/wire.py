"""Compute Engine's ways on the wire: errors, links, filters and pages."""

import json
import re

from tests.standins.clouds.base import Response

ROOT = "https://www.googleapis.com/compute/v1/"


class Refusal(Exception):
    def __init__(self, status, reason, message):
        super().__init__(message)
        self.status, self.reason = status, reason

    @property
    def response(self):
        error = {"message": str(self), "domain": "global", "reason": self.reason}
        return as_json({"error": {"code": self.status, "message": str(self), "errors": [error]}}, self.status)


def as_json(content, status=200):
    return Response(status, json.dumps(content).encode(), {"Content-Type": "application/json"})


def require(condition, field, why):
    if not condition:
        raise Refusal(400, "invalid", f"Invalid value for field '{field}': {why}.")


def not_found(path):
    return Refusal(404, "notFound", f"The resource '{path}' was not found")


def exists(path):
    return Refusal(409, "alreadyExists", f"The resource '{path}' already exists")


def in_use(path, user):
    return Refusal(400, "resourceInUseByAnotherResource", f"'{path}' is already being used by '{user}'")


def last(link):
    return link.rpartition("/")[2]


def region_of(zone):
    return zone.rpartition("-")[0]


def check_labels(labels):
    require(len(labels) <= 64, "resource.labels", "there are more than 64")
    for key, value in labels.items():
        is_valid = re.fullmatch(r"[^\W\d_][\w-]{0,62}", key) and re.fullmatch(r"[\w-]{0,63}", value)
        require(
            is_valid and (key + value).lower() == key + value, "resource.labels", f"{key} breaks the rules"
        )


def filtered(items, query):
    """Knows one comparison: `FIELD = "TEXT"`, or `FIELD eq "PATTERN"`, which must match the whole field."""
    if "filter" not in query:
        return items
    parts = re.fullmatch(r'([\w.-]+) (=|eq) "([^"]*)"', query["filter"])
    require(parts and "orderBy" not in query, "filter", "invalid list filter expression")
    field, operator, text = parts.groups()
    pattern = re.compile(text if operator == "eq" else re.escape(text))

    def value_in(item):
        for key in field.split("."):
            item = item.get(key, {})
        return item

    return [item for item in items if isinstance(value := value_in(item), str) and pattern.fullmatch(value)]


def page(items, query, size):
    asked = int(query.get("maxResults", 500))
    require(asked <= 500, "maxResults", "it must be at most 500")
    items, start = filtered(items, query), int(query.get("pageToken", 0))
    end = start + min(size, asked)
    return {"items": items[start:end]} | ({"nextPageToken": str(end)} if end < len(items) else {})
