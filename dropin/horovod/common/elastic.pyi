from ringcoll.horovod.common.elastic import *
