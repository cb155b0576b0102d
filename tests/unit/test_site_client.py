import random
from pathlib import Path

import pytest
import torch
from samples import provision

import fl_sim


def test_the_sdk_takes_uint8_tensors_and_leaves_the_hosts_random_state_alone():
    class Noisy(torch.utils.data.Dataset):
        classes = ("cat", "dog")

        def __len__(self):
            return 4

        def __getitem__(self, index):
            random.random()
            return torch.randint(256, (3, 8, 8), dtype=torch.uint8), torch.tensor(index % 2)

    before = random.getstate(), torch.get_rng_state().tolist()
    fl_sim.Site(provision() / "a", Noisy())
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert Path("kits/a/state/dataset/manifest.csv").read_text().split()[1:3] == [
        "0.png,cat",
        "1.png,dog",
    ]
    with pytest.raises(fl_sim.InputError, match=r"item 0 .* float32"):
        fl_sim.Site("kits/a", [(torch.zeros(3, 8, 8), "cat")])
