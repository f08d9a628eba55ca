from ringcoll import RingError


class HorovodInternalError(RingError):
    """A collective failed. `ranks` lists the ranks at fault, numbered within the process set."""


class HostsUpdatedInterrupt(RuntimeError):
    """The job's hosts have changed. `hvd.elastic.run` catches it, and the job starts again."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync
