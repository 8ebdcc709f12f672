"""Could a node hold a shape if nothing else ran on it?"""

from collections import Counter
from collections.abc import Callable, Iterable

from hostler.proto.job import Shape
from hostler.proto.node import NodeInfo
from hostler.proto.problems import Refusal
from hostler.proto.text import count, quoted
from hostler.proto.units import format_size


def never_fits(shape: Shape, nodes: Iterable[NodeInfo], reserve_mib: int) -> Refusal | None:
    """The first need that rules out every node left, with the largest size that would fit."""
    left = list(nodes)
    model = shape.gpu_model
    if model is not None and not any(gpu.is_a(model) for node in left for gpu in node.gpus):
        models = ", ".join(sorted({gpu.label for node in left for gpu in node.gpus})) or "no GPUs"
        return Refusal(f"gpu_model: no node has a GPU like {quoted(model)}; there is: {models}", "gpu_model")

    def gpus(node: NodeInfo) -> int:
        return max(Counter(gpu.label for gpu in node.gpus if gpu.is_a(model)).values(), default=0)

    def gpu_memory_mib(node: NodeInfo) -> int:
        return max((gpu.lendable_mib(reserve_mib) for gpu in node.gpus if gpu.is_a(model)), default=0)

    kind = "GPU" if model is None else f"{model} GPU"
    needs: list[tuple[str, int, Callable[[NodeInfo], int], Callable[[int], str]]] = [
        ("gpus", shape.gpus, gpus, lambda n: count(n, kind)),
        ("gpu_memory", shape.gpu_memory_mib, gpu_memory_mib, lambda mib: f"{format_size(mib)} of one {kind}"),
        ("cpus", shape.least_cpus, lambda node: node.cpus, lambda n: count(n, "core")),
        ("memory", shape.memory_mib, lambda node: node.memory_mib, lambda mib: f"{format_size(mib)} of RAM"),
    ]
    narrowed_by: list[str] = []
    for field, asked, has, show in needs:
        enough = [node for node in left if has(node) >= asked]
        if left and not enough:
            beside = f" beside {' and '.join(narrowed_by)}" if narrowed_by else ""
            most = show(max(has(node) for node in left))
            return Refusal(f"{field}: no node has {show(asked)}{beside}; the most that fits is {most}", field)
        if len(enough) < len(left):
            narrowed_by.append(show(asked))
        left = enough
    return None


def too_few_nodes(shape: Shape, wanted: int, nodes: Iterable[NodeInfo], reserve_mib: int) -> Refusal | None:
    able = sum(not never_fits(shape, [node], reserve_mib) for node in nodes)
    if able >= wanted:
        return None
    return Refusal(
        f"nodes: it asks for {wanted}, but there is room for it on only {count(able, 'node')}", "nodes"
    )
