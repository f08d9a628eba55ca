"""scripts/tools/check_installs.sh runs this, in the one environment that has TensorFlow."""

import pytest

import ringcoll as rc

tf = pytest.importorskip("tensorflow")


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: 2 * x, lambda x: [x, x]])
def test_a_tensor_is_refused_only_under_a_tape(wrap):
    weight = tf.Variable([1.0, 2.0])
    for call in (rc.allreduce, lambda x: rc.submit(rc.allreduce, x).result()):
        with tf.GradientTape(), pytest.raises(TypeError, match="lose its gradient"):
            call(wrap(weight))
        with tf.GradientTape():
            assert call(tf.size(wrap(weight))) == rc.size() * tf.size(wrap(weight)).numpy()
        assert (call(wrap(weight)) == rc.size() * tf.convert_to_tensor(wrap(weight)).numpy()).all()
