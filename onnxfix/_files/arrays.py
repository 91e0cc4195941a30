"""Read examples and constants from the files that NumPy writes."""

import os
import zipfile

import numpy as np

from onnxfix._errors import InputError
from onnxfix._files.messages import quote, reason
from onnxfix._files.reading import require_file


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Return the arrays of a .npz file by name, or that of a .npy file as `arr_0`.

    Nothing is unpickled.
    """
    require_file(path)
    with open(path, "rb") as file:
        is_lone = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    if not (is_lone or zipfile.is_zipfile(path)):
        raise InputError(
            f"{quote(path)} is not a .npz archive or a .npy file; "
            "write it with numpy.savez(file, name=array)"
        )
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if is_lone else dict(loaded)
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
