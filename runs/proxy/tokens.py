"""Who may call a project's services. All tokens' digests are held, so no request makes a query of its own."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from uuid import UUID

from dstackd.core.async_database import in_database
from dstackd.core.models import GlobalRole, Member, Project, ProjectRole, Token
from fleets.gateways.keeper.credentials import words_of
from runs.proxy.failures import Failure
from runs.proxy.refreshing import Refresher
from runs.proxy.routes import database_is_away

_GENERATED = re.compile("[0-9a-f]{48}")
_MAX_FOREIGN = 10_000


@dataclass(frozen=True)
class _Holder:
    token: Token
    is_active: bool
    projects: frozenset[str]

    @property
    def works(self) -> bool:
        """The clock is read here, so a token expires on time even while the database is away."""
        return self.is_active and not self.token.is_expired


class Tokens:
    def __init__(self, is_in_use: Callable[[], bool]) -> None:
        self._holders: dict[str, _Holder] = {}
        self._foreign: set[str] = set()  # Services' own keys that look like ours.
        self._used: set[str] = set()  # Since the last load.
        self._refresher = Refresher(self._load, is_in_use)

    async def require_member(self, authorization: bytes, project: str) -> None:
        """No token is 401 and a bad one 403, as in the API."""
        scheme, _, token = authorization.decode("latin-1").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            message = "Send a token, as the header `Authorization: Bearer <token>`."
            raise Failure(401, message, [(b"www-authenticate", b"Bearer")])
        digest = Token.digest_of(token)
        if self._refresher.is_stale or not self._admits(digest, project):
            await self._refresher.refresh()
        if self._admits(digest, project):
            self._used.add(digest)
            return
        if self._refresher.is_failing:
            raise database_is_away()
        if digest in self._holders and self._holders[digest].works:
            raise Failure(403, f"This takes the role 'user' in project '{project}', if that exists.")
        raise Failure(403, "The token is unknown, expired or revoked, or its user is inactive.")

    async def is_ours(self, authorization: bytes) -> bool:
        """Whether any word of the header is a token of this server."""
        words = {Token.digest_of(word): word for word in words_of(authorization.decode("latin-1"))}
        maybe_new = {
            digest
            for digest, word in words.items()
            if digest not in self._holders and digest not in self._foreign and _GENERATED.fullmatch(word)
        }
        if maybe_new or self._refresher.is_stale:
            await self._refresher.refresh()
            if self._refresher.is_failing and (maybe_new or not self._holders):
                raise database_is_away()
            if len(self._foreign) >= _MAX_FOREIGN:
                self._foreign.clear()
            self._foreign |= maybe_new
        return any(digest in self._holders for digest in words)

    def _admits(self, digest: str, project: str) -> bool:
        holder = self._holders.get(digest)
        return holder is not None and holder.works and project in holder.projects

    async def _load(self) -> None:
        used, self._used = self._used, set()
        self._holders = await in_database(_load_holders, used)


def _load_holders(used: set[str]) -> dict[str, _Holder]:
    names = dict(Project.objects.existing().values_list("id", "name"))
    every_project = frozenset(names.values())
    joined: defaultdict[UUID, set[str]] = defaultdict(set)
    # A call can change things, wake the service and cost money, so viewers make none.
    for user_id, project_id in Member.objects.exclude(role=ProjectRole.VIEWER).values_list(
        "user_id", "project_id"
    ):
        if project_id in names:
            joined[user_id].add(names[project_id])
    holders = {}
    columns = "digest", "id", "expires_at", "last_used_at", "user_id", "user__is_active", "user__global_role"
    for digest, token_id, expires_at, last_used_at, user_id, is_active, role in Token.objects.values_list(
        *columns
    ):
        token = Token(id=token_id, expires_at=expires_at, last_used_at=last_used_at)
        if digest in used:
            token.note_use()
        projects = every_project if role == GlobalRole.ADMIN else frozenset(joined[user_id])
        holders[digest] = _Holder(token, is_active, projects)
    return holders
