"""How much a repair may spend. The defaults lie above real use; the user can raise each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """Each field has a flag of the same name, such as `--max-nodes`."""

    max_nodes: int = 1_000_000  # with subgraphs, and with function calls expanded
    max_depth: int = 32  # subgraphs and function calls inside one another
    check_seconds: float = 120.0  # one load or one run in the runtime
    check_memory: float = 16.0  # GiB that the runtime may allocate, mapped weights aside
