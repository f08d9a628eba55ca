from ringcoll.horovod.torch.functions import *
