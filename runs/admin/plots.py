"""What a job has used of its CPUs, memory and GPUs."""

import math
from collections.abc import Sequence

from dstackd.core.admin.sections import Chart, Columns, Section, Series
from fleets.usage import read_samples
from runs.models import Job
from runs.placements import resources_of

MAX_SAMPLES = 1440
MAX_POINTS = 360

_GIB = 2**30


def plots_of(job: Job | None) -> Section:
    """Each axis reaches to what the job was given."""
    latest = list(read_samples(job.id, since=None)[:MAX_SAMPLES]) if job else []
    if job is None or job.placement is None or not latest:
        return Columns([Chart("CPU", [], []), Chart("Memory", [], [])])
    samples = latest[:: math.ceil(len(latest) / MAX_POINTS)][::-1]
    times = [sample.taken_at for sample in samples]
    share = resources_of(job.placement)
    cpus = Series("Used", [sample.cpu_percent / 100 for sample in samples])
    memory = Series("Working set", [sample.working_set_bytes / _GIB for sample in samples])
    charts = [
        Chart("CPU", times, [cpus], "CPUs", highest=share["cpus"]),
        Chart("Memory", times, [memory], "GB", highest=share["memory_mib"] / 1024),
    ]
    if gpus := share["gpus"]:
        busy = _each_gpu([sample.gpu_busy_percent for sample in samples], len(gpus), unit=1)
        used = _each_gpu([sample.gpu_memory_bytes for sample in samples], len(gpus), unit=_GIB)
        charts.append(Chart("GPU", times, busy, "%", highest=100))
        charts.append(Chart("GPU memory", times, used, "GB", highest=gpus[0]["memory_mib"] / 1024))
    return Columns(charts)


def _each_gpu(readings: Sequence[Sequence[int | None]], count: int, *, unit: int) -> list[Series]:
    """What the host's tool did not say is a gap."""

    def value(reading: Sequence[int | None], gpu: int) -> float | None:
        return None if gpu >= len(reading) or (amount := reading[gpu]) is None else amount / unit

    return [Series(f"GPU {gpu}", [value(reading, gpu) for reading in readings]) for gpu in range(count)]
