from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """`/metrics`, as Prometheus's own Python parser reads it."""

    def __init__(self, api):
        reply = api.request("/metrics", b"", method="GET")
        assert reply.status == 200, reply.content
        self.text = reply.content.decode()
        families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in families for sample in family.samples]
        self.types = {sample.name: family.type for family in families for sample in family.samples}
        series = [(sample.name, frozenset(sample.labels.items())) for sample in self.samples]
        assert len(series) == len(set(series))

    def find(self, name, **labels):
        return [one for one in self.samples if one.name == name and labels.items() <= one.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.find(name, **labels))

    def by(self, label, name, **labels):
        return {sample.labels[label]: sample.value for sample in self.find(name, **labels)}
