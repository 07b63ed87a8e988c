"""Times conjax against other implementations. Run `python -m benchmarks --help`."""

import os

# Some machines pin OpenBLAS to an older CPU, which slows NumPy. This runs before NumPy loads.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)
# JAX would otherwise take most of a GPU's memory, which PyTorch also needs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
