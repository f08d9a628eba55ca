from ringcoll.horovod.runner import *
