"""PopDist's interface on ringcoll. An instance is a rank; replicas are only counted.

Outside `poprun` there is one instance with one replica.
"""

import os
from collections.abc import Callable, Collection
from typing import Any

import ringcoll as rc

__all__ = [
    "execute_on_instances",
    "getInstanceIndex",
    "getLocalInstanceIndex",
    "getNumInstances",
    "getNumIpusPerReplica",
    "getNumLocalReplicas",
    "getNumTotalReplicas",
    "getReplicaIndexOffset",
    "init",
    "isPopdistEnvSet",
    "synchronize",
]


def _number(variable: str, default: int) -> int:
    return int(os.environ.get(variable, default)) if isPopdistEnvSet() else default


def isPopdistEnvSet() -> bool:
    """Whether `poprun` started this process."""
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def init() -> None:
    """Start MPI. Nothing else here needs it to have been called."""
    rc.size()


def getInstanceIndex() -> int:
    return _number("RANK", 0)


def getLocalInstanceIndex() -> int:
    """This instance's number on its host."""
    return _number("LOCAL_RANK", 0)


def getNumInstances() -> int:
    return _number("WORLD_SIZE", 1)


def getNumTotalReplicas() -> int:
    return _number("POPDIST_NUM_TOTAL_REPLICAS", 1)


def getNumLocalReplicas() -> int:
    """How many replicas this instance has."""
    return getNumTotalReplicas() // getNumInstances()


def getReplicaIndexOffset() -> int:
    """The number of this instance's first replica."""
    return getInstanceIndex() * getNumLocalReplicas()


def getNumIpusPerReplica() -> int:
    return _number("POPDIST_NUM_IPUS_PER_REPLICA", 1)


def synchronize() -> None:
    """Wait for every instance."""
    if isPopdistEnvSet():
        rc.barrier()


def execute_on_instances(
    instances: Collection[int], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """All instances call this and wait for those listed, which return `function`'s result."""
    if unknown := set(instances) - set(range(getNumInstances())):
        raise ValueError(f"there are {getNumInstances()} instances, so none of {sorted(unknown)}")
    result = function(*args, **kwargs) if getInstanceIndex() in instances else None
    synchronize()
    return result
