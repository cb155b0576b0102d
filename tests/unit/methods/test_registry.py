import pytest
from samples import TINY_RESNET, prepare


@pytest.mark.parametrize(
    ("method", "arguments", "parts"),
    [
        ("fedperfix", "", {"adapter", "norm", "head"}),
        ("fedbn", "", {"norm1", "norm2", "norm"}),
        ("fedrep", "", {"head"}),
        ("vanilla-attention", "", {"attn", "head"}),
        ("partial", "layers=patch+position", {"patch_embed", "pos_embed"}),
        ("partial", "layers=mlp,head", {"mlp", "head"}),
        ("apfl", "", {"personal", "alpha"}),
        ("ditto", "", {"personal"}),
        ("fedbabu", "", set()),
    ],
)
def test_what_stays_on_the_client_is_what_the_definition_says(tiny, method, arguments, parts):
    plan = prepare({**tiny, "method": method, "method_args": arguments}).plan
    assert set(plan.names("private")) == {
        name for name in plan.tensors if parts & set(name.split("."))
    }


def test_batchnorm_statistics_are_averaged_unless_the_method_is_fedbn(tiny):
    assert "bn1.running_var" in prepare({**tiny, **TINY_RESNET, "method": "fedavg"}).plan.names(
        "shared"
    )
    kept = prepare({**tiny, **TINY_RESNET, "method": "fedbn"}).plan.names("private")
    assert {"bn1.running_var", "conv1.1.running_mean"} <= set(kept)
