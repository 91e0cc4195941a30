"""Say when another export of the model would settle a refusal, and at which sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from onnxfix._results import Finding
from onnxfix._shapes.request import Request
from onnxfix._verify.job import Job

# Besides the open questions, which another export answers by what it holds.
SETTLED_BY_AN_EXPORT = ("folded-constant", "baked-index", "unknown-trace")
BLOCKS = (32, 16, 8, 4)


def advise(findings: Sequence[Finding], request: Request, job: Job) -> Iterator[Finding]:
    open_ = [
        f for f in findings if f.status == "refused" and (f.id or f.code in SETTLED_BY_AN_EXPORT)
    ]
    lengths = [n for n, axis in request.independent.items() if axis.traced and n != request.batch]
    if not open_ or not lengths:
        return
    taken = {*request.sizes.values(), *(n for export in job.exports for n in export.sizes.values())}
    sizes = []
    for name in lengths:
        size = max([request.sizes[name], *(export.sizes[name] for export in job.exports)])
        # A round size may have to be one. An odd number of such blocks shows every rounding.
        block = next((b for b in BLOCKS if size % b == 0 and size > 4 * b), 1)
        larger = itertools.count(
            (size + size // 4) // block // 2 * 2 * block + 3 * block, 2 * block
        )
        taken.add(new := next(n for n in larger if n not in taken))
        sizes.append(f"{name}={new}")
    message = f"another export of the model, such as one at {', '.join(sizes)}, may settle this"
    yield Finding("further-export", open_[0].node, "note", message, advice="give it with --also")
