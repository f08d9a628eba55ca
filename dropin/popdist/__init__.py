"""An alias of ringcoll.popdist."""

from ringcoll._alias import alias

alias(__name__)
