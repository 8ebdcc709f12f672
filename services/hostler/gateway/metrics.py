"""The cluster's state for Prometheus, worked out when it is asked for."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hostler.gateway.cluster import Cluster
from hostler.gateway.present import Presenter
from hostler.proto.job import JobState

CONTENT_TYPE = CONTENT_TYPE_LATEST
_MIB = 1 << 20


def render(cluster: Cluster) -> bytes:
    return generate_latest(_ClusterCollector(cluster))


class _ClusterCollector(Collector):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def collect(self) -> Iterator[GaugeMetricFamily]:
        state = self._cluster.state
        families: dict[str, GaugeMetricFamily] = {}

        def gauge(name: str, meaning: str, value: float | None, scale: float = 1, **labels: str) -> None:
            family = families.setdefault(
                name, GaugeMetricFamily(f"hostler_{name}", meaning, labels=[*labels])
            )
            if value is not None:
                family.add_metric([*labels.values()], value * scale)

        gauge("ledger_records", "Records in the ledger.", state.seq)
        jobs = Counter(job.state for job in state.jobs.values())
        for job_state in JobState:
            gauge("jobs", "Jobs by state.", jobs[job_state], state=job_state.value)
        for service in state.services.values():
            named = {"service": str(service.id), "service_name": service.spec.name}
            gauge("service_replicas", "Replicas that it is to have.", service.wanted, 1, **named)
            gauge("service_replicas_healthy", "Those that pass their check.", service.healthy, 1, **named)
        for node in map(Presenter(self._cluster).node, state.nodes.values()):
            name = node.name
            gauge("node_ready", "1 if the node takes jobs.", node.state == "ready", node=name)
            gauge("node_cpus", "Cores.", node.cpus, node=name)
            gauge("node_cpus_booked", "Cores booked.", node.cpus_booked, node=name)
            gauge("node_memory_bytes", "RAM.", node.memory_mib, _MIB, node=name)
            gauge("node_memory_booked_bytes", "RAM booked.", node.memory_booked_mib, _MIB, node=name)
            for gpu in node.gpus:
                card = {"node": name, "gpu": str(gpu.index), "emulated": str(gpu.emulated).lower()}
                gauge("gpu_memory_bytes", "GPU memory.", gpu.memory_mib, _MIB, **card)
                gauge("gpu_memory_booked_bytes", "GPU memory booked.", gpu.memory_booked_mib, _MIB, **card)
                gauge("gpu_memory_used_bytes", "GPU memory in use.", gpu.memory_used_mib, _MIB, **card)
                parked = sum(tenant.place == "parked" for tenant in gpu.tenants)
                gauge("gpu_tenants", "Jobs that share the GPU.", len(gpu.tenants), 1, **card)
                gauge("gpu_tenants_parked", "Those whose memory is in host RAM.", parked, 1, **card)
                gauge(
                    "gpu_utilisation_ratio", "Share of time computing.", gpu.utilisation_percent, 0.01, **card
                )
        yield from families.values()
