"""Two plugins with real entry points, which do what the test says."""

SCRIPT = {}


def first(proposal):
    return SCRIPT["first"](proposal)


def second(proposal):
    return SCRIPT["second"](proposal)
