"""`hvd.elastic`: training that outlives the loss of a rank, and follows a changing set of hosts."""

from ringcoll.horovod.common.elastic import State
from ringcoll.horovod.torch.elastic._run import run
from ringcoll.horovod.torch.elastic.sampler import ElasticSampler
from ringcoll.horovod.torch.elastic.state import ObjectState, TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
