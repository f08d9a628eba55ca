from ringcoll.horovod.torch.elastic import *
