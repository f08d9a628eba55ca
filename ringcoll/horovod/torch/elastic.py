from typing import NoReturn

from ringcoll.horovod._unsupported import message


def __getattr__(name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    raise NotImplementedError(message(f"elastic training (hvd.elastic.{name})"))
