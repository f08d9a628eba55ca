from ringcoll.horovod.common import *
