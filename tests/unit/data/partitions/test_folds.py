from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fl_sim.data.partitions.partitioning import partition
from fl_sim.data.partitions.samples import TEST, TRAIN, Samples
from fl_sim.settings.fields import Settings


def patients(seed, count=120):
    """Make samples of patients with one to three images each, and a prescribed split."""
    rng = np.random.default_rng(seed)
    owners = np.repeat(np.arange(count), rng.integers(1, 4, count))
    return Samples(
        rng.integers(3, size=count)[owners],
        rng.permutation(len(owners)),
        np.where(owners < 10, TEST, TRAIN),
        np.array(["a", "b"])[owners % 2],
        groups=owners.astype(str),
        linked=owners,
    )


def in_fold(samples, fold, **settings):
    given = Settings(clients=2, val_fraction=0.15, fold=fold, **settings)
    return partition(samples, given).clients


@given(
    seed=st.integers(0, 99),
    folds=st.integers(2, 6),
    scheme=st.sampled_from(["iid", "domain", "dirichlet"]),
    hash_split=st.booleans(),
)
def test_every_patient_is_tested_once_at_the_same_client_and_never_trains_that_fold(
    seed, folds, scheme, hash_split
):
    samples = patients(seed, 300)
    given = {
        "folds": folds,
        "partition": scheme,
        "alpha": 9,
        "seed": seed,
        "hash_split": hash_split,
    }
    by_fold = [in_fold(samples, fold, **given) for fold in range(1, folds + 1)]
    tested = [split.test for clients in by_fold for split in clients.values()]
    assert sorted(np.concatenate(tested)) == list(range(len(samples.labels)))
    for clients in by_fold:
        for name, split in clients.items():
            assert set(split.everything()) == set(by_fold[0][name].everything())
            seen = samples.linked[np.concatenate([split.train, split.val])]
            assert not np.isin(samples.linked[split.test], seen).any()
    if not hash_split:
        for name in by_fold[0]:
            sizes = [len(set(samples.linked[clients[name].test])) for clients in by_fold]
            assert max(sizes) - min(sizes) <= 1


@given(seed=st.integers(0, 99), scheme=st.sampled_from(["iid", "domain"]))
def test_the_labels_of_a_folds_test_patients_move_no_image_in_that_fold(seed, scheme):
    samples = patients(seed)
    before = in_fold(samples, 2, folds=4, partition=scheme)
    labels = samples.labels.copy()
    for split in before.values():
        labels[split.test] = (labels[split.test] + 1) % 3
    after = in_fold(replace(samples, labels=labels), 2, folds=4, partition=scheme)
    for name, split in before.items():
        np.testing.assert_equal(split.parts(), after[name].parts())
