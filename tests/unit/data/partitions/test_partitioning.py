from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_sim import InputError
from fl_sim.data.partitions.partitioning import partition, partition_site
from fl_sim.data.partitions.samples import TEST, TRAIN, Samples
from fl_sim.settings.fields import Settings

SCHEMES = st.sampled_from(["dirichlet", "iid", "shards", "domain", "domain-dirichlet"])
ALPHAS = st.sampled_from([5e-324, 1e-9, 0.01, 0.5, 1e300])


def make_samples(count=600, classes=5, seed=0, **columns):
    rng = np.random.default_rng(seed)
    domains = np.array(["a", "b"])[np.arange(count) % 2]
    return Samples(
        rng.integers(classes, size=count),
        rng.permutation(count),
        np.full(count, -1),
        domains,
        **columns,
    )


def as_lists(clients, of=lambda indices: indices):
    return {
        name: [of(part).tolist() for part in split.parts().values()]
        for name, split in clients.items()
    }


@given(
    scheme=SCHEMES,
    alpha=ALPHAS,
    half=st.integers(1, 30),
    seed=st.integers(0, 99),
    val=st.sampled_from([0, 0.1]),
)
def test_each_image_is_used_exactly_once_and_each_client_has_enough(scheme, alpha, half, seed, val):
    settings = Settings(
        partition=scheme, alpha=alpha, clients=2 * half, seed=seed, val_fraction=val
    )
    with np.errstate(invalid="raise", divide="raise"):
        clients = partition(make_samples(seed=seed), settings).clients
    assert len(clients) == (2 if scheme == "domain" else 2 * half)
    assert sorted(np.concatenate([split.everything() for split in clients.values()])) == list(
        range(600)
    )
    for split in clients.values():
        total = len(split.everything())
        assert total >= 10
        assert abs(len(split.test) - total / 4) <= 0.5
        assert abs(len(split.val) - total * val) <= 0.5


@given(scheme=SCHEMES, alpha=ALPHAS, seed=st.integers(0, 99))
def test_a_group_never_straddles_two_splits(scheme, alpha, seed):
    groups = (
        np.random.default_rng(seed).integers(150, size=600).astype(str)
    )  # some span both domains
    settings = Settings(partition=scheme, alpha=alpha, clients=4, seed=seed, val_fraction=0.2)
    clients = partition(make_samples(groups=groups), settings).clients.values()
    sides = [
        {g for split in clients for g in groups[split.parts()[side]]}
        for side in ("train", "val", "test")
    ]
    assert all(sides)
    assert sum(map(len, sides)) == len(set(groups))
    assert sorted(np.concatenate([split.everything() for split in clients])) == list(range(600))


@given(scheme=SCHEMES, seed=st.integers(0, 99))
def test_the_order_of_the_source_changes_nothing(scheme, seed):
    samples, order = make_samples(), np.random.default_rng(seed).permutation(600)
    shuffled = Samples(
        samples.labels[order], samples.digests[order], samples.splits, samples.domains[order]
    )
    settings = Settings(partition=scheme, clients=4, subset=0.5)
    assert as_lists(partition(shuffled, settings).clients, order.__getitem__) == as_lists(
        partition(samples, settings).clients
    )


def test_a_site_makes_the_split_that_a_simulation_gives_its_domain():
    samples, settings = make_samples(), Settings(partition="domain", val_fraction=0.1, subset=0.7)
    at = np.flatnonzero(samples.domains == "b")
    site = partition_site(
        Samples(samples.labels[at], samples.digests[at], samples.splits[at]), "b", settings
    )
    assert (
        as_lists({"b": site}, at.__getitem__)["b"]
        == as_lists(partition(samples, settings).clients)["b"]
    )


def test_a_group_in_two_domains_goes_to_the_server_whole_and_cannot_be_in_the_target():
    samples = make_samples(groups=(groups := (np.arange(600) // 4).astype(str)))
    dealt = partition(samples, Settings(partition="domain", server_data="0.2"))
    held = np.concatenate([split.everything() for split in dealt.clients.values()])
    assert len(held) + len(dealt.server.train) == 600 > len(held)
    assert not set(groups[held]) & set(groups[dealt.server.train])
    with pytest.raises(InputError, match="both the target and a source"):
        partition(samples, Settings(partition="domain", target="a"))


def test_dirichlet_shares_have_the_variance_of_the_distribution():
    samples = make_samples(80_000, classes=200)
    clients = partition(samples, Settings(clients=10, alpha=0.5)).clients.values()
    counts = np.array(
        [np.bincount(samples.labels[split.everything()], minlength=200) for split in clients]
    )
    assert (counts / counts.sum(0)).var() == pytest.approx(0.1 * 0.9 / (10 * 0.5 + 1), rel=0.15)


def test_shards_give_each_client_few_classes():
    samples = replace(make_samples(), labels=np.arange(600) % 10)
    clients = partition(samples, Settings(partition="shards", clients=10)).clients
    assert {len(set(samples.labels[split.everything()])) for split in clients.values()} <= {1, 2}


def test_prescribed_splits_are_kept_and_validation_comes_out_of_train():
    samples = replace(make_samples(), splits=np.where(np.arange(600) < 100, TEST, TRAIN))
    clients = partition(samples, Settings(partition="iid", val_fraction=0.1)).clients.values()
    assert sorted(np.concatenate([split.test for split in clients])) == list(range(100))
    assert all(len(split.val) for split in clients)


def test_the_target_and_the_servers_share_reach_no_client():
    samples = make_samples()
    dealt = partition(
        samples, Settings(partition="domain", target="B", server_data="0.2", val_fraction=0.1)
    )
    assert list(dealt.clients) == ["a"]
    assert sorted(dealt.server.test) == list(range(1, 600, 2))
    assert (len(dealt.server.train), len(dealt.server.val)) == (54, 6)
    assert len(set(dealt.server.everything()) | set(dealt.clients["a"].everything())) == 600


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients": 61}, "need 610 images, and the data has 600"),
        ({"partition": "domain", "min_samples": 301}, "'a' has 300 images"),
        ({"partition": "domain-dirichlet", "clients": 3}, "multiple of 2"),
        ({"partition": "shards", "shards": 100}, "shards"),
        ({"target": "c"}, "'c' is not a domain"),
    ],
)
def test_an_impossible_split_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        partition(make_samples(), Settings(**settings))


@pytest.mark.parametrize("subset", [1, 0.5])
def test_a_blind_split_ignores_the_labels_of_prescribed_test_images(subset):
    rng, splits = np.random.default_rng(0), np.repeat([0, 2], 100)
    labels, digests = rng.integers(3, size=200), rng.permutation(200)
    relabelled = np.where(splits == 2, rng.integers(3, size=200), labels)

    def dealt(labels, blind):
        given = {"partition": "iid", "clients": 3, "val_fraction": 0.2, "subset": subset}
        split = partition(Samples(labels, digests, splits), Settings(**given, blind_split=blind))
        return [part.tolist() for one in split.clients.values() for part in one.parts().values()]

    assert dealt(labels, True) == dealt(relabelled, True)
    assert dealt(labels, False) != dealt(relabelled, False)
