"""Read and write models, their weights, sample inputs and reports."""

from onnxfix._files.arrays import read_arrays
from onnxfix._files.atomic import check_destination, check_side_file, text_written_after
from onnxfix._files.document import Document, audience_of, destination_for

__all__ = [
    "Document",
    "audience_of",
    "check_destination",
    "check_side_file",
    "destination_for",
    "read_arrays",
    "text_written_after",
]
