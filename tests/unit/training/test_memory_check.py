import psutil
import pytest
from samples import command, flags


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        ({"model_args": "embed_dim=1048576"}, "model-args"),
        ({"model_args": "embed_dim=8192,depth=100000"}, "model-args"),
        ({"model_args": "embed_dim=512,depth=20", "method_args": "hidden=65536"}, "method-args"),
        ({"model_args": "embed_dim=2048,patch_size=1", "image_size": 2048}, "image-size"),
    ],
)
def test_a_model_too_large_for_memory_names_the_setting(tiny, monkeypatch, change, setting):
    memory = psutil.virtual_memory()._replace(total=8 * 2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    status, _, errors = command("run", *flags(tiny | change))
    assert (status, f"comes from `{setting}`" in errors) == (2, True), errors
