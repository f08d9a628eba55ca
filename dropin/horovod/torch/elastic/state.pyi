from ringcoll.horovod.torch.elastic.state import *
