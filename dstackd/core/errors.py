"""Domain errors. Actions raise them; the API, the admin and the command each show them in their own way."""


class Refused(Exception):
    """A request that cannot be carried out. The message names the thing, the cause and the way out."""

    code = "error"


class NotFound(Refused):
    code = "resource_not_exists"


class AlreadyExists(Refused):
    code = "resource_exists"


class Forbidden(Refused):
    """The user lacks the role."""


class MalformedDocument(Refused):
    """Text that is not JSON or YAML, or is beyond their limits."""


class CannotStart(Exception):
    """The server's settings or surroundings are wrong. The message is one line."""
