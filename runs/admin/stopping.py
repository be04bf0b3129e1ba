"""The actions Stop and Abort."""

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest

from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.scoping import Row
from dstackd.core.models import User
from fleets.admin.live import LiveAdmin


class StoppingAdmin(LiveAdmin[Row]):
    def stop_active(self, selected: QuerySet[Row], *, abort: bool, actor: User) -> int:
        """Return how many of them had not finished."""
        raise NotImplementedError

    @admin.action(description="Stop")
    def stop(self, request: HttpRequest, selected: QuerySet[Row]) -> None:
        self._tell(request, "Stopping", self.stop_active(selected, abort=False, actor=actor_of(request)))

    @admin.action(description="Abort")
    def abort(self, request: HttpRequest, selected: QuerySet[Row]) -> None:
        self._tell(request, "Aborting", self.stop_active(selected, abort=True, actor=actor_of(request)))

    def _tell(self, request: HttpRequest, verb: str, count: int) -> None:
        noun = self.opts.verbose_name if count == 1 else self.opts.verbose_name_plural
        if count:
            self.message_user(request, f"{verb} {count} {noun}.")
        else:
            self.message_user(request, f"Those {noun} have finished already.", messages.WARNING)
