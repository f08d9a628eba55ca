"""Tracers and tapes record what is done to a tensor, and would not see a ringcoll call."""

import sys

from ringcoll._arrays.torch_tensors import is_tensor, private


def refuse_recording(value: object) -> None:
    if is_tensor(value):
        if tracer := private().tracer():
            raise TypeError(f"{tracer} cannot follow a ringcoll call: make the call outside it")
    elif _is_under_a_tape(value):
        raise TypeError(
            "a watched TensorFlow tensor would lose its gradient: make the call outside the "
            "GradientTape, or pass tensor.numpy()"
        )


def _is_under_a_tape(value: object) -> bool:
    tapes = sys.modules.get("tensorflow.python.eager.record")
    if not (
        tapes
        and tapes.could_possibly_record()
        and (tf := sys.modules["tensorflow"]).is_tensor(value)
    ):
        return False
    # Reading a variable is what makes a tape watch it.
    return bool(tapes.pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes([tf.convert_to_tensor(value)]))
