"""What a run or a fleet asks of one backend in particular."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from backends.offers import Traits
from dstackd.core.specs.base import Spec, require_distinct
from dstackd.core.specs.scalars import Count

DEFAULT_MIN_RELIABILITY = 0.9


class OfferOrder(StrEnum):
    SCORE = "score"
    PRICE = "price"


class BackendOptions(Spec):
    """One entry of `backend_options`. Only Vast.ai has any."""

    type: Literal["vastai"] = "vastai"
    offer_order: OfferOrder | None = None
    min_reliability: Annotated[float, Field(ge=0, le=1)] | None = None
    min_score: Count | None = None


def _one_for_each_backend(entries: list[BackendOptions]) -> list[BackendOptions]:
    require_distinct((entry.type for entry in entries), field="type")
    return entries


BackendOptionsList = Annotated[list[BackendOptions], AfterValidator(_one_for_each_backend)]


@dataclass(frozen=True)
class Standards:
    """What the options of a run and its fleet come to together. They bind only listings that are rated."""

    is_by_score: bool
    min_reliability: float
    min_score: float

    @classmethod
    def of(cls, entries: Sequence[BackendOptions]) -> "Standards":
        reliabilities = (it.min_reliability for it in entries if it.min_reliability is not None)
        return cls(
            all(it.offer_order is not OfferOrder.PRICE for it in entries),
            max(reliabilities, default=DEFAULT_MIN_RELIABILITY),
            max((it.min_score or 0 for it in entries), default=0),
        )

    def are_met_by(self, traits: Traits) -> bool:
        ratings = (traits.reliability, self.min_reliability), (traits.score, self.min_score)
        return all(rating is None or rating >= least for rating, least in ratings)
