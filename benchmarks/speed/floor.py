"""The least that any checked repair costs: load the model, run it once, and copy the file.

Run as `python floor.py IN OUT`, on a model with static inputs.
"""

import shutil
import sys

import numpy as np
import onnxruntime as ort

COMMAND = (sys.executable, __file__)
TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}

if __name__ == "__main__":
    session = ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
    session.run(None, {x.name: np.ones(x.shape, TYPES[x.type]) for x in session.get_inputs()})
    shutil.copyfile(*sys.argv[1:])
