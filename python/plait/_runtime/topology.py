"""Where a model's ranks run on one machine.

A NUMA node is a set of cores with memory of their own, such as one socket. Linux puts a page on the
node of the thread that first writes it, so a rank that is pinned to a node loads its weights there.
"""

import itertools
import os
from pathlib import Path

SYSTEM = Path("/sys/devices/system")
_SAME_BITS_RANKS = (8, 4, 2, 1)

# A physical core is the CPUs, as Linux numbers them, that share its arithmetic units.
Core = frozenset[int]


def _read_cpus(file: Path) -> set[int]:
    spans = (part.partition("-") for part in file.read_text().strip().split(",") if part)
    return {cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)}


def find_nodes(allowed: set[int] | None = None, system: Path = SYSTEM) -> list[list[Core]]:
    """The cores that this process may use, for each node that has any."""
    allowed = allowed or os.sched_getaffinity(0)
    folders = sorted(system.glob("node/node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    nodes = [cpus for folder in folders if (cpus := _read_cpus(folder / "cpulist") & allowed)]

    def core_of(cpu: int) -> Core:
        siblings = system / f"cpu/cpu{cpu}/topology/thread_siblings_list"
        return frozenset(_read_cpus(siblings) & allowed if siblings.exists() else {cpu})

    return [sorted({core_of(cpu) for cpu in cpus}, key=min) for cpus in nodes or [allowed]]


def usual_ranks(nodes: list[list[Core]]) -> int:
    """The most ranks that keep the same bits, and that each get equally many whole nodes.

    Ranks have equal work, so fewer are better if one would have under half another's cores.
    """
    for ranks in _SAME_BITS_RANKS:
        if len(nodes) % ranks == 0:
            cores = [len(each) for each in place_ranks(nodes, ranks)]
            if 2 * min(cores) >= max(cores):
                return ranks
    raise AssertionError("one rank always does")


def place_ranks(nodes: list[list[Core]], ranks: int) -> list[list[Core]]:
    """Each rank's cores. Ranks share a core only if there are too few."""
    if len(nodes) % ranks == 0:
        each = len(nodes) // ranks
        return [
            [core for node in nodes[rank * each :][:each] for core in node] for rank in range(ranks)
        ]
    if ranks % len(nodes) == 0:
        return [share for node in nodes for share in _cut(node, ranks // len(nodes))]
    return _cut([core for node in nodes for core in node], ranks)


def _cut(cores: list[Core], parts: int) -> list[list[Core]]:
    starts = [part * len(cores) // parts for part in range(parts + 1)]
    return [cores[start : max(end, start + 1)] for start, end in itertools.pairwise(starts)]
