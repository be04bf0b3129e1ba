"""The hardware that the stand-in has, and its catalogue."""

from typing import NamedTuple

from tests.standins.clouds.runpod.rules import CpuQuery, GpuQuery, require

SOLD_OUT = "There are no longer any instances available with the requested specifications."


class Kind(NamedTuple):
    name: str
    vendor: str
    gpu_gb: int
    cpus: int  # For each GPU, as are the next two.
    memory_gb: int
    price: float


class Stock:
    REGIONS = ("EU-RO-1", "US-KS-2")
    OTHER_REGION = "AP-JP-1"  # It has no network volumes, and is not in `config`.
    SMALL = "cpu3g-2-8"
    GPU = "NVIDIA L4"
    BIG = "NVIDIA H100 80GB HBM3"
    AMD = "AMD Instinct MI300X OAM"
    KINDS = {
        GPU: Kind("L4", "nvidia", 24, 6, 31, 0.4),
        BIG: Kind("H100", "nvidia", 80, 20, 125, 3.0),
        AMD: Kind("MI300X", "amd", 192, 24, 283, 3.5),
    }
    # The community has `GPU`, at half the price. Runpod knows a data centre for only some of its hosts.
    COUNTRIES = {"NL": "EU-NL-7", "CA": None}
    CPU_PRICE, GB_PER_CPU, DISK_GB_PER_CPU = 0.04, 4, 200

    @classmethod
    def catalogue(cls):
        def row(gpu_type, place, count, share=1, extra=",x86,{}"):
            kind = cls.KINDS[gpu_type]
            hardware = f"{kind.cpus * count},{kind.memory_gb * count},{count},{kind.name},{kind.gpu_gb}"
            return f"{gpu_type},{place},{kind.price * count * share},{hardware},False,,{kind.vendor},{extra}"

        rows = [row(cls.GPU, country, 1, 0.5) for country in cls.COUNTRIES]
        for region in (*cls.REGIONS, cls.OTHER_REGION):
            rows += [
                f"{cls.SMALL},{region},0.08,2,8,0,,,False,{2 * cls.DISK_GB_PER_CPU},,runpod-cpu,x86,{{}}",
                row(cls.GPU, region, 1),
                row(cls.AMD, region, 1),
                row(cls.BIG, region, 8),
                row(cls.BIG, region, 8, 1.25, 'runpod-cluster,x86,"{""pod_counts"": [2, 3, 4, 5, 6, 7, 8]}"'),
            ]
        return rows

    def price_of(self, type_id, cloud):
        usual = self.KINDS[type_id].price if type_id in self.KINDS else self.CPU_PRICE
        return usual * self.dearness * (0.5 if cloud == "COMMUNITY" else 1)

    def places_with(self, instance_type, *, cloud="SECURE", count=1, cuda="", is_cluster=False):
        """From each region that has such a machine free to its data centre."""
        if count > self.most_free or (cuda and instance_type == self.AMD):
            return {}
        if (is_cluster and instance_type != self.BIG) or (cloud == "COMMUNITY" and instance_type != self.GPU):
            return {}
        centres = {region: region for region in (*self.REGIONS, self.OTHER_REGION)}
        places = self.COUNTRIES if cloud == "COMMUNITY" else centres
        return {place: at for place, at in places.items() if (place, instance_type) not in self.sold_out}

    def list_gpus(self, query):
        asked, gpus = GpuQuery.read(query), []
        for type_id, kind in self.KINDS.items():
            places = self.places_with(
                type_id,
                cloud=asked.cloud,
                count=asked.count,
                cuda=asked.min_cuda_version,
                is_cluster=asked.product == "CLUSTER",
            )
            if asked.country_codes:
                places = {it: at for it, at in places.items() if it in asked.country_codes.split(",")}
            price = {cloud.lower(): self.price_of(type_id, cloud) for cloud in ("SECURE", "COMMUNITY")}
            if any(places.values()) or not asked.country_codes:
                gpus.append({"id": type_id, "name": kind.name, "price": price, **_availability(places)})
        return {"gpus": gpus}

    def list_cpus(self, query):
        count = CpuQuery.read(query).vcpu_count
        require(count.bit_count() == 1, "vcpuCount must be a power of two")
        places = self.places_with(f"cpu3g-{count}-{count * self.GB_PER_CPU}")
        price = {"securePerVcpu": self.price_of("cpu3g", "SECURE"), "serverlessPerVcpu": 0.03}
        return {"cpus": [{"id": "cpu3g", "price": price, **_availability(places)}]}

    def list_data_centres(self, query):
        centres = dict.fromkeys(self.REGIONS, ("STANDARD", "HIGH_PERFORMANCE")) | {self.OTHER_REGION: ()}
        return {"dataCenters": [{"id": name, "networkVolumeTypes": types} for name, types in centres.items()]}


def _availability(places):
    centres = [{"id": centre, "availability": "LOW"} for centre in places.values() if centre]
    return {"availability": "LOW" if places else "NONE", **({"dataCenters": centres} if centres else {})}
