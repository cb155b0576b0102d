import pytest
from references import with_arguments
from samples import prepare


@pytest.mark.parametrize(
    ("init", "spread"), [("zero", 0), ("uniform", 0.03 / 3**0.5), ("normal", 0.03)]
)
def test_experts_start_as_asked(tiny_a2xp, init, spread):
    first = prepare(with_arguments(tiny_a2xp, init=init) | {"image_size": 32}).initial["experts.0"]
    assert first.std() == pytest.approx(spread, rel=0.1)


def test_the_preset_is_the_prefix_form_and_the_papers_stays_the_default(tiny_a2xp):
    small = {"weights": "", "image_size": 8, "method_args": "", "preset": "a2xp-prefix"}
    assert "experts.0.up" in prepare(tiny_a2xp | small).initial
    assert "experts.0" in prepare(tiny_a2xp).initial
