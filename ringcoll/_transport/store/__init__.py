"""Rings on one host with no MPI. The only code that knows stores."""
