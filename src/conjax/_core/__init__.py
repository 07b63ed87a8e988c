"""States, the sufficient statistics of data, and the conjugate update that combines them."""
