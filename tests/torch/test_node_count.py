"""A repaired graph beside the exporter's own dynamic one."""

import torch

import onnxfix
from tests.helpers import assert_answers, run, weights


def test_a_repair_has_no_more_nodes_than_a_dynamic_export():
    class Head(torch.nn.Module):
        def forward(self, x):
            rows, columns = (torch.arange(n) + 0.5 for n in x.shape[2:])
            cells = torch.stack(torch.meshgrid(rows, columns, indexing="ij")).flatten(1)
            return (x.flatten(2) + cells) * torch.full((cells.shape[1],), 8.0)

    def exported(**options):
        example = (torch.zeros(1, 2, 6, 7),)
        return torch.onnx.export(Head(), example, input_names=["x"], **options).model_proto

    dynamic = exported(dynamic_shapes=[{0: "batch", 2: "height", 3: "width"}])
    fixed, x = onnxfix.repair(exported(), shapes=[-1, 2, -1, -1]), {"x": weights(3, 2, 4, 9)}
    assert_answers(fixed, x, run(dynamic, x))
    assert len(fixed.graph.node) <= len(dynamic.graph.node)
