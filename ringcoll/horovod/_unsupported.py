"""The parts of Horovod that are out of scope."""


def message(part: str) -> str:
    return f"ringcoll's Horovod interface covers horovod.torch only: {part} is not supported"
