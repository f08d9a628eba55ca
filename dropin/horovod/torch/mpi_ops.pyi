from ringcoll.horovod.torch.mpi_ops import *
