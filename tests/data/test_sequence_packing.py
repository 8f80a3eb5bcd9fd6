import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.data.sequence_packing import Encoded, pack_best_fit, pack_sequences


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 20), max_size=40), st.integers(1, 6))
def test_packed_sequences_round_trip_through_layout(lengths, slots):
    sequences = [Encoded([100 * (n + 1) + i for i in range(size)], size // 2 or None) for n, size in enumerate(lengths)]
    layout = pack_best_fit(np.array(lengths, int), 20, slots)
    tokens = pack_sequences(sequences, layout, (layout.row_count + 1, 20, slots), pad_id=7)

    assert (tokens.ids_BL != 7).sum() == (tokens.sequences_BL > 0).sum() == sum(lengths)
    for (ids, second), row, sequence_index, start in zip(sequences, *layout, strict=True):
        in_sequence = tokens.sequences_BL[row] == sequence_index + 1
        assert tokens.ids_BL[row, in_sequence].tolist() == ids
        assert tokens.positions_BL[row, in_sequence].tolist() == list(range(len(ids)))
        assert tokens.types_BL[row, in_sequence].sum() == (len(ids) - second if second else 0)
        assert tokens.starts_BS[row, sequence_index] == start == in_sequence.argmax()


def test_mixed_lengths_leave_little_padding():
    lengths = np.random.default_rng(0).integers(5, 60, 2000)
    assert lengths.sum() / (pack_best_fit(lengths, 128, 16).row_count * 128) > 0.98
