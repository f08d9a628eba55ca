"""cloudpickle where it is installed, so that lambdas and a script's own functions can travel."""

import pickle


def dumps(value: object) -> bytes:
    try:
        import cloudpickle
    except ImportError:
        return pickle.dumps(value)
    return bytes(cloudpickle.dumps(value))
