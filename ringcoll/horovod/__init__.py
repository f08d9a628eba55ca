"""Horovod's interface on ringcoll: `import ringcoll.horovod.torch as hvd`."""

from ringcoll.horovod.runner import run

__all__ = ["run"]

# The release whose interface this is. Scripts compare against it.
__version__ = "0.28.1"
