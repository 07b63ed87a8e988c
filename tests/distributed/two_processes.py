"""Two processes that each hold half of the rows. `test_devices.py` runs this in a namespace."""

import fcntl
import socket
import struct
import subprocess
import sys

COORDINATOR = "127.0.0.1:29500"


def launch_workers():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in an empty namespace"
    SIOCSIFFLAGS, IFF_UP = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
    # Gloo binds to the address of the host name, which is private to this namespace too.
    socket.sethostname("localhost")
    workers = [subprocess.Popen([sys.executable, __file__, str(rank)]) for rank in range(2)]
    sys.exit(any([worker.wait() for worker in workers]))


def run_worker(rank):
    import jax
    import numpy as np

    import conjax as cx

    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        COORDINATOR,
        num_processes=2,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=COORDINATOR,
        initialization_timeout=60,
    )
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2, 500, 3)).astype("float32")
    y = rng.normal(size=(2, 500)).astype("float32")
    mesh = jax.make_mesh((2,), ("rows",))
    rows = jax.P("rows")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=jax.P())
    def compress(X, y):
        return cx.merge_across(cx.compress(X, y), "rows")

    local = jax.make_array_from_process_local_data(
        jax.NamedSharding(mesh, rows), (X[rank], y[rank])
    )
    state = cx.condition(cx.flat_prior(3), compress(*local))
    np.testing.assert_allclose(
        state.mean, np.linalg.lstsq(X.reshape(-1, 3), y.ravel())[0], atol=1e-6
    )
    print("agrees")


if __name__ == "__main__":
    run_worker(int(sys.argv[1])) if sys.argv[1:] else launch_workers()
