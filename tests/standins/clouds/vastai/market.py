"""The offers, and searching them, after `search_offers.yaml` in Vast.ai's docs."""

from tests.standins.clouds.vastai.wire import answer, require, select

DEFAULT_LIMIT, MOST_ROWS = 64, 512
FILTERS = {
    *("ask_contract_id", "compute_cap", "cpu_arch", "cpu_cores", "cpu_cores_effective", "cpu_ram"),
    *("cuda_max_good", "datacenter", "direct_port_count", "disk_space", "dph_total", "duration"),
    *("geolocation", "gpu_arch", "gpu_name", "gpu_ram", "gpu_total_ram", "id", "inet_down", "machine_id"),
    *("min_bid", "num_gpus", "reliability", "rentable", "storage_cost", "verified"),
}
ASK = {
    "geolocation": "Texas, US",
    "gpu_name": "RTX 4090",
    "gpu_arch": "nvidia",
    "gpu_ram": 24564,
    "num_gpus": 1,
    "compute_cap": 890,
    "cuda_max_good": 13.0,
    "cpu_arch": "amd64",
    "cpu_cores": 64,
    "cpu_cores_effective": 16.0,
    "cpu_ram": 256000,
    "disk_space": 1000.5,
    "direct_port_count": 12,
    "duration": 3e6,
    "inet_down": 800.0,
    "dph_base": 0.4,
    "storage_cost": 0.18,
    "reliability": 0.99,
    "score": 200.0,
    "hosting_type": 1,
    "verification": "verified",
    "rentable": True,
    "rented": False,
}


class Market:
    def __init__(self):
        self.asks = {}
        self.rows_left = 20_000  # Of the day's quota.

    def add(self, ask_id=None, **fields):
        ask_id = int(ask_id or max(self.asks, default=0) + 1)
        ask = ASK | {"id": ask_id, "machine_id": ask_id + 50_000} | fields
        self.asks[ask_id] = {"min_bid": (ask["dph_base"] or 0) / 2} | ask
        return self.asks[ask_id]

    def search(self, query):
        if self.rows_left <= 0:
            body = {"error": "search_quota_exceeded", "msg": "Daily search row quota exhausted"}
            return answer(body, 429, {"Retry-After": 21527})
        limit, order = query.pop("limit", DEFAULT_LIMIT), query.pop("order", [])
        require(query.pop("type", "ondemand") in ("ondemand", "bid", "reserved"), "Invalid type")
        found = select(self.asks.values(), query, FILTERS, _read)
        for column, direction in reversed(order):
            require(
                column in (*FILTERS, "score") and direction in ("asc", "desc"),
                "Invalid order",
                "invalid_request",
            )
            found.sort(key=lambda ask, column=column: _read(ask, column) or 0, reverse=direction == "desc")
        rows = found[: min(limit, MOST_ROWS)]
        self.rows_left -= len(rows)
        return answer({"offers": rows, "truncated": len(rows) < min(limit, len(found))})


def _read(ask, column):
    """Some filters are not what the rows show."""
    match column:
        case "id":  # As its users report, it is taken and matches nothing.
            return None
        case "ask_contract_id":
            return ask["id"]
        case "geolocation":
            return ask[column] and ask[column][-2:]
        case "dph_total":  # With the 5 GB of disk that a search assumes.
            return (ask["dph_base"] or 0) + ask["storage_cost"] * 5 / 720
        case "gpu_total_ram":
            return ask["gpu_ram"] * ask["num_gpus"]
        case "verified":
            return ask["verification"] == "verified"
        case "datacenter":
            return ask["hosting_type"] == 1
    return ask[column]
