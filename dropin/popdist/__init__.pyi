from ringcoll.popdist import *
