import pytest
import torch
from networks import PIXELS, built, features
from samples import prepare, resolved

from fl_sim.data.preprocessing import Preprocessor
from fl_sim.models.factory import create_network, preprocessing


@pytest.mark.parametrize(
    "given",
    [
        {"weights": "someone/model"},
        {"weights": "hf-hub:someone/model"},
        {
            "model": "hf_hub:someone/model",
            "preset": "closed-form",
            "method": "fedavg",
            "image_size": 8,
        },
        {
            "weights": "someone/model",
            "model": "vit_tiny_patch16_224",
            "image_size": 8,
            "model_args": "embed_dim=16,depth=2,patch_size=4,mlp_ratio=2",
        },
    ],
)
def test_any_transformers_vit_is_built_from_its_config(hub, given):
    (network, settings), images = built(**given), torch.randn(2, 3, 8, 8)
    assert torch.equal(features(network, images), features(hub, images))
    assert list(settings.mean) == PIXELS["mean"]


@pytest.mark.parametrize(("side", "averaged"), [(112, True), (224, False), (448, False)])
def test_positions_are_averaged_for_images_smaller_than_usual(hub, side, averaged):
    settings = resolved({"weights": "someone/model", "image_size": side})
    assert settings.model_args["antialias_positions"] is averaged


@pytest.mark.parametrize(
    "given",
    [
        {"weights": "timm/vit_base_patch16_clip_224.openai"},
        {"weights": "pretrained", "model": "vit_base_patch16_clip_224.openai"},
        {"weights": "timm/vit_base_patch16_clip_224.openai", "model": "vit_base_patch16_clip_224"},
    ],
)
def test_openais_clip_gets_the_gelu_that_it_was_trained_with(given):
    settings = resolved(given)
    network = create_network(settings.model, settings.model_args | {"depth": 1}, 2, 32)
    x = torch.linspace(-3, 3, 7)
    torch.testing.assert_close(network.blocks[0].mlp.act(x), x * torch.sigmoid(1.702 * x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "side"),
    [
        ("facebook/dinov2-small", 224),
        ("facebook/dinov2-small", 112),
        ("google/vit-base-patch16-224", 224),
    ],
)
@torch.no_grad()
def test_features_are_those_of_transformers_own_classes(repository, side, monkeypatch):
    """It downloads both repositories, and needs `pip install transformers`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # the reference is its plain PyTorch code
    transformers = pytest.importorskip("transformers")
    pixels = torch.randint(256, (2, side, side, 3), dtype=torch.uint8).numpy()
    processor = transformers.AutoImageProcessor.from_pretrained(repository)
    inputs = processor(list(pixels), do_resize=False, do_center_crop=False, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(repository)(**inputs).last_hidden_state[:, 0]
    sampled = {"antialias_positions": False} if side < 224 else {}
    network, settings = built(weights=repository, image_size=side, model_args=sampled)
    images = Preprocessor(preprocessing(settings, side), torch.device("cpu"))(pixels)
    torch.testing.assert_close(features(network, images), expected, atol=2e-4, rtol=1e-3)


def test_weights_that_bring_no_configuration_are_told_how_many_heads_are_assumed(tiny):
    model = {"model": "vit_tiny_patch16_224", "model_args": {"depth": 1}, "image_size": 16}
    torch.save(create_network(model["model"], {"depth": 1}, 0, 16).state_dict(), "w.pth")
    warnings = prepare(tiny | model | {"weights": "w.pth", "lr": 1e-5}).plan.warnings
    assert any("3 attention heads" in one and "`num_heads`" in one for one in warnings)
