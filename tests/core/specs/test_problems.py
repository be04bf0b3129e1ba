from typing import Annotated, Literal

import pytest
from pydantic import Field, ValidationError

from dstackd.core.specs.base import Spec
from dstackd.core.specs.durations import Duration
from dstackd.core.specs.problems import describe_problems
from dstackd.core.specs.tags import Tags
from tests.support.spec_cases import cases, only_problem


class Cat(Spec):
    kind: Literal["cat"]


class Dog(Spec):
    kind: Literal["dog"]


class Body(Spec):
    wait: Duration | list[int] = 0
    tags: Tags = {}
    cat: Cat | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None


PROBLEMS = {
    "a key": ("tags: {a b: c}", "tags.a b: A tag's key is 1 to 60 letters, digits, `_` and `-`"),
    "an unknown field": ("colour: red", "colour: Unknown field. Check its spelling, or remove it"),
    "no class is named": ("cat: 1", "cat: Input should be a mapping"),
    "no tag is echoed": ("pet: {kind: hunter2}", "pet: 'kind' should be one of 'cat', 'dog'"),
}


@cases(("text", "expected"), PROBLEMS)
def test_problems_are_worded_for_users(text, expected):
    assert only_problem(Body, text) == expected


def test_a_union_gives_one_entry_at_its_field():
    with pytest.raises(ValidationError) as caught:
        Body(wait=-1)
    assert describe_problems(caught.value) == [
        {"loc": ["wait"], "msg": "A duration cannot be negative", "type": "value_error"}
    ]
