import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.data.bucketing import ShapeBucketer


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 20) | st.integers(1, 300), max_size=120),
    st.booleans(),
    st.sampled_from([(512,), (2048, 16384)]),
    st.sampled_from([0, 500, np.inf]),
)
def test_every_sequence_is_placed_once_without_overlap(lengths, packs, budgets, patience):
    lengths_N, planned_indices = np.array(lengths, np.int64), []
    for indices_N, layout, (rows, length, sequences_per_row) in ShapeBucketer(
        packs, budgets, patience, 300
    ).plan_batches(lengths_N):
        token_uses, sequence_uses = np.zeros((rows, length), int), np.zeros((rows, sequences_per_row), int)
        for index, row, sequence_index, start in zip(indices_N, *layout, strict=True):
            token_uses[row, start + np.arange(lengths_N[index])] += 1
            sequence_uses[row, sequence_index] += 1
        assert token_uses.max() == sequence_uses.max() == 1
        assert packs or (sequences_per_row == 1 and length <= 300)
        planned_indices += indices_N.tolist()
    assert sorted(planned_indices) == list(range(len(lengths)))


def test_mixed_lengths_need_few_shapes_and_little_padding():
    lengths_N = np.random.default_rng(0).lognormal(3.3, 0.5, 5000).clip(3, 256).astype(np.int64)
    shapes = [plan.shape for plan in ShapeBucketer(True, (512,), 4000).plan_batches(lengths_N)]
    assert len(set(shapes)) <= 3
    assert sum(rows * length for rows, length, _ in shapes) < 1.03 * lengths_N.sum()


def test_tighter_shape_is_used_once_padding_exceeds_compile_cost():
    bucketer = ShapeBucketer(True, (512,), 1000)
    lengths = [plan.shape[1] for _ in range(30) for plan in bucketer.plan_batches(np.array([70]))]
    assert lengths == [128] * 17 + [72] * 13
