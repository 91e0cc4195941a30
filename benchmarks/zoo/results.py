"""The outcome of one tool on one case, kept in the cache."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from benchmarks._cache import staged
from benchmarks.zoo.catalog import Case

Verdict = Literal["right", "refused", "broken", "silently wrong"]
VERDICTS: tuple[Verdict, ...] = ("right", "refused", "broken", "silently wrong")


@dataclass(frozen=True)
class Result:
    """`seconds` is the tool's own wall time; `evidence` is what onnxfix claimed for each axis."""

    tool: str
    case: str
    kind: str
    data_dependent: bool
    verdict: Verdict
    seconds: float
    detail: str
    evidence: dict[str, str] = field(default_factory=dict)
    openvino: str = ""  # the verdict there, for a result of onnxfix that is right

    def save(self, cache: Path) -> None:
        with staged(_path(cache, self.tool, self.case)) as path:
            path.write_text(json.dumps(asdict(self)), encoding="utf-8")


def load(cache: Path, tools: Iterable[str], cases: Sequence[Case]) -> list[Result]:
    """The latest result of each tool on each case that it has been run on."""
    paths = [_path(cache, tool, case.name) for tool in tools for case in cases]
    return [Result(**json.loads(path.read_bytes())) for path in paths if path.exists()]


def _path(cache: Path, tool: str, case: str) -> Path:
    return cache / "zoo" / "results" / tool / f"{case}.json"
