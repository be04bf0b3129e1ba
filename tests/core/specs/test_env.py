from dstackd.core.specs.env import Env, EnvSentinel
from tests.support.spec_cases import cases, only_problem, parse

ACCEPTED = {
    "a list": ("[A=1, B=x=y, C=]", {"A": "1", "B": "x=y", "C": ""}),
    "a name alone": ("[A]", {"A": EnvSentinel(key="A")}),
    "several lines": (r'["A=x\ny"]', {"A": "x\ny"}),
    "numbers become text": ("{A: 1, B: 0.5}", {"A": "1", "B": "0.5"}),
}

REFUSED = {
    "a repeated name": ("[A=hunter2, A=hunter2]", "2 entries have the `name` 'A'"),
    "a value alone": ("[A=1, hunter2!]", "Entry 2 must be `NAME=value`"),
    "a mapping in a list": ("[A: hunter2]", "Entry 1 must be `NAME=value`"),
    "an assignment as a name": ("{A=hunter2}", "entry 1 is empty or has `=`"),
    "an empty name": ("{'': hunter2}", "entry 1 is empty"),
    "a bare yes": ("{A: yes}", "A: The value must be text or a number. Put it in quotes"),
    "text": ("A=hunter2", "Expected a mapping"),
}


@cases(("text", "expected"), ACCEPTED)
def test_env_becomes_a_mapping(text, expected):
    assert parse(Env, text) == expected


@cases(("text", "expected"), REFUSED)
def test_refusal_names_the_cause_but_no_value(text, expected):
    problem = only_problem(Env, text)
    assert expected in problem
    assert "hunter2" not in problem
