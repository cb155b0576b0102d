import pytest

from fl_sim.data.sources.file_search import matcher


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("masks", ["masks/a.png", "x/masks/a.png"]),
        ("**/masks/*", ["masks/a.png", "x/masks/a.png"]),
        ("/masks/", ["masks/a.png"]),
        ("./masks", ["masks/a.png"]),
        ("*_m.png", ["x/a_m.png"]),
        ("x/*.png", ["x/masks/a.png", "x/a_m.png"]),
        ("mask", []),
    ],
)
def test_what_a_pattern_excludes(pattern, matched):
    names = ["masks/a.png", "x/masks/a.png", "x/a_m.png", "nomasks/a.png"]
    assert list(filter(matcher([pattern]), names)) == matched
