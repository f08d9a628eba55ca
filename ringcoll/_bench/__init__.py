"""`ringcoll bench`: ringcoll beside the running MPI, size by size."""
