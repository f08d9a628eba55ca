from ringcoll.horovod._unsupported import message

raise ImportError(message("Ray"))
