import collections
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.core.errors import DataError
from bertjax.data.labeled.examples import QuestionExample, TaggingExample, TextExample
from bertjax.data.labeled.splits import split_stratified


def make_text_examples(labels):
    return [TextExample(str(index), f"text {index}", None, label) for index, label in enumerate(labels)]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 60), max_size=12), st.floats(0.05, 0.5), st.integers(0, 9))
def test_each_label_contributes_its_fraction_and_retains_a_training_example(sizes, share, seed):
    sizes = [*sizes, 20]
    examples = make_text_examples(str(label) for label, size in enumerate(sizes) for _ in range(size))
    train, validation = split_stratified(examples, share, seed)
    assert sorted(train + validation) == sorted(examples)
    assert {example.label for example in train} == {example.label for example in examples}
    assert abs(len(validation) - share * len(examples)) <= 1 + sizes.count(1) * share
    counts = collections.Counter(example.label for example in validation)
    assert all(abs(counts[str(label)] - share * size) <= 1 + sizes.count(1) for label, size in enumerate(sizes))


def test_split_is_determined_by_seed():
    examples = make_text_examples("ab" * 50)
    assert (
        split_stratified(examples, 0.2, 0) == split_stratified(examples, 0.2, 0) != split_stratified(examples, 0.2, 1)
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda index, group: TextExample(
            str(index), f"Text  {group}" if index % 2 else f"text {group}", None, "ab"[index % 2]
        ),
        lambda index, group: TaggingExample(str(index), (str(index),), group, ("O",)),
        lambda index, group: QuestionExample(str(index), f"{index}?", f"passage {group}", ()),
    ],
)
def test_duplicates_documents_and_passages_stay_in_one_split(make):
    splits = split_stratified([make(index, index // 5) for index in range(200)], 0.25, 0)
    train, validation = ({int(example.id) // 5 for example in split} for split in splits)
    assert (len(train), len(validation)) == (30, 10)


def test_regression_targets_and_rare_multi_labels_are_stratified():
    _, validation = split_stratified(make_text_examples(map(float, range(100))), 0.1, 0)
    assert [example.label // 10 for example in validation] == list(range(10))
    _, validation = split_stratified(make_text_examples([("common",)] * 95 + [("common", "rare")] * 5), 0.2, 0)
    assert sum("rare" in example.label for example in validation) == 1


def test_tiny_dataset_holds_out_one_example_or_raises():
    assert [len(split) for split in split_stratified(make_text_examples("aab"), 0.1, 0)] == [2, 1]
    with pytest.raises(DataError, match="Cannot hold out"):
        split_stratified(make_text_examples("abc"), 0.1, 0)


@pytest.mark.parametrize("seed", range(20))
def test_excluded_examples_and_their_duplicates_are_never_held_out(seed):
    generator = random.Random(seed)
    examples = [
        TextExample(str(index), f"t{generator.randrange(300)}", None, generator.choice("aabc")) for index in range(200)
    ]
    excluded_indices = set(generator.sample(range(200), generator.randrange(1, 170)))
    train, validation = split_stratified(examples, 0.1, seed, excluded_indices)
    assert sorted(train + validation) == sorted(examples)
    assert 0 < len(validation) <= 22
    assert {example.text for example in validation}.isdisjoint(examples[index].text for index in excluded_indices)
