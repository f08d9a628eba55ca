import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ringcoll._algorithms.layout import Fusion, balanced


@given(
    tensors=st.lists(st.tuples(st.integers(0, 9), st.sampled_from([1, 2, 4, 16])), min_size=1),
    ranks=st.integers(1, 5),
    rows=st.integers(0, 3),
    unit=st.integers(1, 3),
    segment_bytes=st.sampled_from([32, 64, 96]),
)
def test_segments_cover_each_element_once(tensors, ranks, rows, unit, segment_bytes):
    lengths, itemsizes = zip(*tensors)
    fusion = Fusion([(rows, balanced(length, ranks), unit) for length in lengths], itemsizes)
    seen = [np.zeros((rows, length * unit), int) for length in lengths]
    for chunk in range(ranks):
        for low in range(0, fusion.chunk_bytes(chunk), segment_bytes):
            pieces = list(fusion.pieces(chunk, low, low + segment_bytes))
            for tensor, first, count in pieces:
                seen[tensor][:, fusion.columns(tensor, chunk)].flat[first : first + count] += 1
            assert 0 < sum(count * itemsizes[at] for at, _, count in pieces) <= segment_bytes
    assert all((each == 1).all() for each in seen)
