"""Python loops over time, which an export unrolls."""

from pathlib import Path

import torch

STATES = 16


class Cells(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = torch.nn.LSTMCell(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state, results = None, []
        for t in range(x.shape[1]):
            state = self.cell(x[:, t], state)
            results.append(state[0])
        return torch.stack(results, 1)


class SelectiveScan(torch.nn.Module):
    """The recurrence of a state-space layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rates = torch.nn.Parameter(-torch.rand(width, STATES))
        self.gates = torch.nn.Linear(width, 2 * STATES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        write, read = self.gates(x).chunk(2, -1)
        decay, added = (
            torch.exp(x.sigmoid()[..., None] * self.rates),
            x[..., None] * write[:, :, None],
        )
        state, results = torch.zeros(len(x), x.shape[2], STATES), []
        for t in range(x.shape[1]):
            state = decay[:, t] * state + added[:, t]
            results.append((state @ read[:, t, :, None])[..., 0])
        return torch.stack(results, 1)


def export(is_lstm: bool, shape: tuple[int, int, int], path: Path) -> None:
    module = (Cells if is_lstm else SelectiveScan)(shape[2]).eval()
    options = {"input_names": ["x"], "external_data": False, "verbose": False}
    torch.onnx.export(module, (torch.randn(shape),), str(path), **options)
