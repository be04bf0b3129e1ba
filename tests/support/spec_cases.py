"""For tables of named cases, whose inputs are written in YAML as users would write them."""

import pytest
from pydantic import ValidationError

from dstackd.core.documents import load_yaml
from dstackd.core.specs.problems import describe_problems
from dstackd.core.specs.unions import parse_as


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table.keys())


def parse(annotation, text):
    return parse_as(annotation, load_yaml(text.encode()))


def only_problem(annotation, text):
    """Return `path: message`, having checked that there is just one problem."""
    with pytest.raises(ValidationError) as caught:
        parse(annotation, text)
    [problem] = describe_problems(caught.value)
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
