from backends.resources import Range, ResourcesSpec
from tests.support.spec_cases import cases, only_problem, parse

SHORTHAND = {
    "a count": ("cpu: 4", "cpu: {count: {min: 4, max: 4}}"),
    "an architecture keeps the default count": ("cpu: ARM", "cpu: {arch: arm, count: {min: 2}}"),
    "an older client's CPUs": ("cpu: {min: 4, max: null}", "cpu: {count: {min: 4}}"),
    "units": ("memory: 512 mb .. 1TB", "memory: {min: 0.5, max: 1024}"),
    "a GPU's name asks for one": ("gpu: H100", "gpu: {name: [H100], count: {min: 1}}"),
    "parts in any order": ("gpu: 2:80GB:amd", "gpu: {vendor: amd, memory: 80, count: 2}"),
    "a vendor's other name": ("gpu: tpu:tpu-v4", "gpu: {vendor: google, name: [v4]}"),
    "a compute capability": ("gpu: {compute_capability: 8.0}", "gpu: {compute_capability: [8, 0]}"),
    "a disk": ("disk: 1TB..", "disk: {size: {min: 1024}}"),
    "the defaults": ("{}", "{cpu: 2.., memory: 8GB.., gpu: 0.., disk: 100GB..}"),
}

REFUSED = {
    "no ends": ("cpu: ..", "cpu.count: A range needs a minimum"),
    "backwards": ("memory: 8GB..4GB", "memory: The range's minimum is above its maximum"),
    "negative": ("gpu: -1", "gpu.count: An amount must be between 0"),
    "an unknown unit": ("memory: 16GiB", "memory: Write a size as a number with MB, GB or TB"),
    "not a number": ("shm_size: nan", "shm_size: Input should be a finite number"),
    "two counts": ("gpu: '1:A100:2'", "gpu: Two parts give the `count`"),
    "an empty part": ("gpu: 'A100:'", "gpu: A part is empty"),
    "an empty name": ("gpu: 'A100,'", "gpu: A GPU name is empty"),
    "yes is no amount": ("gpu: yes", "gpu.count: Expected an amount"),
}


@cases(("short", "long"), SHORTHAND)
def test_shorthand_means_the_long_form(short, long):
    assert parse(ResourcesSpec, short) == parse(ResourcesSpec, long)


@cases(("text", "expected"), REFUSED)
def test_refusal_names_the_field(text, expected):
    assert only_problem(ResourcesSpec, text).startswith(expected)


def test_a_range_includes_its_ends():
    assert [n for n in range(6) if n in Range[int](min=2, max=4)] == [2, 3, 4]
    assert [n for n in range(6) if n in Range[int](max=0)] == [0]
    assert [n for n in range(6) if n in Range[int](min=4)] == [4, 5]


def test_a_range_prints_as_its_shorthand():
    for text in ("2", "0.5..8", "0..", "..1048576"):
        assert str(Range[float].model_validate(text)) == text
