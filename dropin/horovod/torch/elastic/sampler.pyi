from ringcoll.horovod.torch.elastic.sampler import *
