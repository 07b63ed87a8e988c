import functools
import sys
from types import SimpleNamespace

import jax
import pytest

from conjax._kernels import cpu, cuda, portable
from conjax._kernels.cpu import qr, target
from conjax._kernels.cuda import launch
from tests.kernels import cuda_emulator

OPERATIONS = [
    "update_qr",
    "solve_triangular",
    "find_dependent_columns",
    "combine_basis_columns",
    "rotate_until_orthogonal",
]


@pytest.fixture(params=["portable", "cuda", "cpu2", "cpu4", "cpu8", "cpu4-panels"])
def backend(request, monkeypatch):
    """One lowering's operations, from and to NumPy. Without a card, host threads run CUDA's."""
    name = request.param
    module = {"portable": portable, "cuda": cuda}.get(name, cpu)
    if module is cpu:
        # LLVM splits vectors that are wider than the host's.
        host = target.get_host_target()._replace(lane_count=int(name[3]))
        monkeypatch.setattr(target, "get_host_target", lambda: host)
    if name.endswith("panels"):
        # Narrow models then take the kernel of wide ones.
        monkeypatch.setattr(qr, "_MAX_LANE_NUMBERS", 0)
    is_emulated = name == "cuda" and jax.default_backend() != "gpu"
    if is_emulated:
        if sys.platform != "linux":
            pytest.skip("the emulator needs pthread barriers")
        monkeypatch.setattr(launch, "run_module", cuda_emulator.run_module)

    def run(operation, *operands, **options):
        function = functools.partial(getattr(module, operation), **options)
        with jax.default_device("cpu" if module is cpu else None):
            return jax.device_get((function if is_emulated else jax.jit(function))(*operands))

    return SimpleNamespace(**{each: functools.partial(run, each) for each in OPERATIONS})
