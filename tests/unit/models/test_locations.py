from unittest.mock import Mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from networks import built
from samples import TINY_VIT, prepare

import fl_sim
from fl_sim.models import locations


def test_offline_a_repository_whose_weights_alone_were_fetched_still_loads(hub, monkeypatch):
    monkeypatch.setattr(
        locations, "hf_hub_download", Mock(side_effect=LocalEntryNotFoundError("offline"))
    )
    cached = {"model.safetensors": "hub/model.safetensors"}
    monkeypatch.setattr(locations, "try_to_load_from_cache", lambda _, name: cached.get(name))
    network, _ = built(
        weights="someone/model", model_args=TINY_VIT | {"mlp_ratio": 2}, image_size=8
    )
    assert torch.equal(network.cls_token, hub.cls_token)


def test_a_gated_repository_says_so(tiny, monkeypatch):
    monkeypatch.setattr(
        locations, "hf_hub_download", Mock(side_effect=GatedRepoError("403", response=Mock()))
    )
    with pytest.raises(fl_sim.InputError, match=r"is gated\.\nAsk for access"):
        prepare(tiny | {"weights": "someone/gated"})
