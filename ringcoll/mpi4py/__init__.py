"""mpi4py communicators whose collectives run on ringcoll.

`python -m ringcoll.mpi4py script.py` gives a whole program one as `MPI.COMM_WORLD`.
"""

from ringcoll.mpi4py._classes import wrap

__all__ = ["wrap"]
