from ringcoll.horovod.torch.sync_batch_norm import *
