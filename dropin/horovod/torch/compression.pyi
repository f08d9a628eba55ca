from ringcoll.horovod.torch.compression import *
