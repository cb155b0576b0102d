"""Adapters on a ViT's last blocks start from cached tokens."""

from pathlib import Path

import pytest
import torch
from samples import TINY_VIT, outcome, shared
from timm.layers import PatchEmbed

import fl_sim


@pytest.fixture
def last_block(tiny):
    model = {"model_args": TINY_VIT | {"depth": 3}, "partition": "iid", "optimizer": "sgd"}
    return tiny | model | {"method": "lora", "method_args": "depth=1", "cache_dir": "cache"}


def stored_tokens():
    return list(Path("cache").rglob("embeddings/*.tokens"))


@pytest.fixture
def images_embedded():
    sizes = []

    def count(layer, inputs, _):
        if isinstance(layer, PatchEmbed):
            sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield sizes


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"method": "fedperfix-prefix-only", "method_args": "depth=2,hidden=4"},
        {"model_args": TINY_VIT | {"depth": 3, "global_pool": "token_avg", "reg_tokens": 1}},
    ],
    ids=["lora", "prefixes", "pooled tokens"],
)
def test_each_image_passes_the_frozen_blocks_once_and_the_result_is_the_same(
    last_block, change, images_embedded, monkeypatch
):
    fl_sim.run(**last_block | change)
    assert sum(images_embedded) == 96 + 1  # the check of the model takes one
    monkeypatch.setattr("fl_sim.training.speedups.can_be_split", lambda _: False)
    fl_sim.run(**last_block | change | {"out": "plain"})
    assert sum(images_embedded) == 96 + 1 + 2 * 96 + 1
    torch.testing.assert_close(shared("run"), shared("plain"), atol=1e-6, rtol=0)


def test_tokens_that_are_damaged_or_have_no_room_on_disk_give_the_same_bits(
    last_block, monkeypatch
):
    fl_sim.run(**last_block | {"out": "undisturbed"})
    for file in stored_tokens():
        file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    fl_sim.run(**last_block | {"out": "damaged"})
    for file in stored_tokens():
        file.unlink()
    monkeypatch.setattr("fl_sim.training.token_file._SPARE_DISK_BYTES", 2**60)
    fl_sim.run(**last_block | {"out": "full"})
    assert not stored_tokens()
    assert outcome("damaged") == outcome("full") == outcome("undisturbed")


@pytest.mark.parametrize(
    "change",
    [{"method_args": ""}, {"epsilon": 3}, {"model_args": TINY_VIT | {"drop_path_rate": 0.5}}],
    ids=["every block", "DP-SGD", "dropout"],
)
def test_no_tokens_are_cached_where_they_would_change_or_leak(last_block, change):
    fl_sim.run(**last_block | change | {"rounds": 1})
    assert not stored_tokens()


def test_augmented_images_pass_the_whole_network_in_every_round(last_block, images_embedded):
    summary = fl_sim.run(**last_block, augment="crop-flip")
    train = sum(client["n_train"] for client in summary["clients"].values())
    assert sum(images_embedded) == 1 + 2 * train + (96 - train)
