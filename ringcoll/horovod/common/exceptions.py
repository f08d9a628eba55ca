from ringcoll._errors import RingError


class HorovodInternalError(RingError):
    """A collective failed. `ranks` lists the ranks at fault, numbered within the process set."""
