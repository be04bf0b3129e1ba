import random
from itertools import count

from dstackd.core.models import Project

_ADJECTIVES = "amber brisk calm deft eager gentle hardy keen lucid mellow nimble quiet spry steady tidy vivid"
_NOUNS = "alder badger cedar condor dune egret fjord gecko heron ibis lark marten osprey pika tapir wren"


def generate_run_name(project: Project) -> str:
    """Return an `adjective-noun-N` that none of the project's runs has."""
    stem = f"{random.choice(_ADJECTIVES.split())}-{random.choice(_NOUNS.split())}"
    taken = set(project.runs.existing().filter(name__startswith=stem).values_list("name", flat=True))
    return next(name for number in count(1) if (name := f"{stem}-{number}") not in taken)
