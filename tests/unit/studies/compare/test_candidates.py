from pathlib import Path

from samples import TINY_RESNET

from fl_sim.settings.layers import normalize
from fl_sim.studies.compare.candidates import candidates


def listed(given):
    cells = candidates(normalize(given, Path.cwd())).cells
    return [f"{cell.method}/{cell.varied['scope'][0]}" for cell, _ in cells]


def test_the_candidates_suit_the_network_and_real_sites_are_never_pooled(pretrained):
    assert listed(pretrained | {"federation": "kit"}) == [
        *("closed-form/f", "closed-form/a", "fedperfix-prefix-only/f", "lora/f", "lora/a")
    ]
    assert listed(TINY_RESNET) == ["fedrep/f", "fedavg/f", "fedavg/a", "fedavg/p"]
    assert "fedbn/f" in listed(pretrained | TINY_RESNET)
    assert "closed-form with own prior/f" in listed(pretrained | {"select_by": "accuracy"})
    assert listed(pretrained | {"method": "ffa-lora"})[-1] == "ffa-lora/f"
