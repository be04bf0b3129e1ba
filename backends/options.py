"""What a run or a fleet asks of one backend in particular."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dstackd.core.specs.base import Spec, require_distinct
from dstackd.core.specs.scalars import Count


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
