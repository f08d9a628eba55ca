"""The only part of the core that knows MPI. The rest sees it through ../interfaces.py."""
