"""An alias of ringcoll.horovod."""

from ringcoll._alias import alias

alias(__name__)
