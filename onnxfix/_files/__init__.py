"""Read and write models, their weights, sample inputs and reports."""

from onnxfix._files.atomic import check_destination, write_text
from onnxfix._files.document import Document
from onnxfix._files.npz import read_npz

__all__ = ["Document", "check_destination", "read_npz", "write_text"]
