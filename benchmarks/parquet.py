"""Time and peak memory of a stream from Parquet: `python -m benchmarks.parquet [ROWS]`."""

import resource
import sys
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import conjax as cx

row_count = int(float(sys.argv[1])) if sys.argv[1:] else 10**8
rng = np.random.default_rng(0)
beta = np.arange(8, dtype="float32")
schema = pa.schema([(name, pa.float32()) for name in [*"abcdefgh", "target"]])

with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
    with pq.ParquetWriter(file.name, schema, compression="none", use_dictionary=False) as writer:
        for start in range(0, row_count, 500_000):
            block = rng.standard_normal((9, min(500_000, row_count - start)), "float32")
            block[8] += beta @ block[:8]
            writer.write_table(pa.table(list(block), schema=schema))

    start = time.perf_counter()
    source = pq.ParquetFile(file.name, pre_buffer=False)
    blocks = (np.asarray(batch.to_tensor()) for batch in source.iter_batches())
    state = cx.stream(cx.flat_prior(8), ((block[:, :8], block[:, 8]) for block in blocks))
    error = np.abs(state.mean - beta).max()

peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
seconds = time.perf_counter() - start
print(f"{row_count:,} rows in {seconds:.1f} s, peak memory {peak_megabytes:.0f} MB")
print(f"The mean is within {error:.0e} of the true coefficients; its std is {state.std.max():.0e}.")
