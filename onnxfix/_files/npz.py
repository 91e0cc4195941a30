"""Read sample inputs from a NumPy archive."""

import os
import zipfile

import numpy as np

from onnxfix._errors import InputError
from onnxfix._files.messages import quote, reason
from onnxfix._files.reading import require_file


def read_npz(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays of a .npz file by name. Nothing is unpickled."""
    require_file(path)
    if not zipfile.is_zipfile(path):
        raise InputError(
            f"{quote(path)} is not a .npz archive; write it with numpy.savez(file, name=array)"
        )
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except Exception as error:  # NumPy, zipfile and the decompressors share no base class
        if "allow_pickle" in str(error):
            raise InputError(
                f"{quote(path)} holds Python objects, which are never loaded; "
                "store numbers, or strings with dtype=str"
            ) from error
        raise InputError(f"cannot read {quote(path)}: {reason(error)}") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"{quote(name)} in {quote(path)} is not a NumPy array")
    if not arrays:
        raise InputError(f"{quote(path)} holds no arrays")
    return arrays
