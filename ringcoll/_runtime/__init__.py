"""The process around a ring: loading MPI, exit and fork, and the background threads."""
