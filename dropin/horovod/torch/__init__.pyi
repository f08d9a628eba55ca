from ringcoll.horovod.torch import *
