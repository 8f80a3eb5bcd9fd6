import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.data.rng import fold_in, make_key, sample_integers, sample_uniform
from bertjax.data.shuffling import interleave_sources, permute_indices

quick = settings(max_examples=40, derandomize=True, deadline=None)


@quick
@given(st.integers(1, 3000), st.integers(-(2**70), 2**70))
def test_permute_indices_is_a_bijection(size, seed):
    shuffled = permute_indices(np.arange(size), size, np.repeat(make_key(seed), size))
    assert sorted(shuffled) == list(range(size))


def test_permutation_decorrelates_neighbors_and_keys():
    size = 33_000_000
    first, second = (permute_indices(np.arange(4000), size, np.repeat(make_key(seed), 4000)) for seed in (0, 1))
    assert abs(np.abs(np.diff(first)).mean() / size - 1 / 3) < 0.02
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


@quick
@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.sampled_from([0, 1, 10**13]))
def test_each_interleave_cycle_matches_weights_in_order(shares, lap):
    sources, counts = interleave_sources(lap * sum(shares) + np.arange(sum(shares)), shares)
    for source, weight in enumerate(shares):
        assert counts[sources == source].tolist() == list(range(lap * weight, (lap + 1) * weight))


def test_interleave_is_even_with_large_weights():
    sources, _ = interleave_sources(10**15 + np.arange(1000), [2**29, 2**28, 2**28])
    assert np.abs(np.bincount(sources) - [500, 250, 250]).max() <= 2


def test_samples_are_uniform_and_depend_on_each_counter():
    grid = sample_uniform(make_key(0), np.arange(300)[:, None], np.arange(300))
    assert len(np.unique(grid)) == grid.size
    assert np.abs(np.histogram(grid, 10, (0, 1))[0] / grid.size - 0.1).max() < 0.004
    assert abs(np.corrcoef(grid[1:].ravel(), grid[:-1].ravel())[0, 1]) < 0.015
    assert set(sample_integers(3, make_key(0), np.arange(99))) == {0, 1, 2}


def test_fold_in_matches_splitmix64():
    assert fold_in(np.zeros(1, np.uint64), np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
