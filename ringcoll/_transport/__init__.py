"""Runs a schedule over a layout: through mpi4py, or through memory that ranks share."""
