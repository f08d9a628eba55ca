from ringcoll.horovod.torch.optimizer import *
