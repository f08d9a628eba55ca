from ringcoll.horovod.common.exceptions import *
