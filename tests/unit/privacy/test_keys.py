import pytest
from local_sites import fingerprints
from samples import command


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (lambda a, b, c: [b], "two or more"),
        (lambda a, b, c: [b, c[:-1]], "32 hexadecimal digits"),
        (lambda a, b, c: [f"a={b[2:]}", b, c], "not this site's own fingerprint"),
        (lambda a, b, c: [b, f"c={b[2:]}"], "the same fingerprint"),
        (lambda a, b, c: [b, b, c], "each site once"),
        (lambda a, b, c: [f"{b[:2]}{b[2:].upper().replace('-', ' ')},", c], ""),
    ],
)
def test_fingerprints_are_checked_as_they_are_typed(sites, typed, cause):
    status, _, errors = command("pin", "a", *typed(*fingerprints()))
    assert (status, cause in errors) == (2 if cause else 0, True)
