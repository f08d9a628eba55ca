from ringcoll.horovod.common.process_sets import *
