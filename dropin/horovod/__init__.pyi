from ringcoll.horovod import *

__version__: str
