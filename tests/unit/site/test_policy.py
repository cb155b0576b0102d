from pathlib import Path

import pytest
from samples import command

from fl_sim.site.policy import read_policy


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('methods = ["fedavg", "own:Method"]', {"methods": ["fedavg", "own:Method"]}),
        ('\ufeffMethods = "fedavg, lora"\r\n', {"methods": ["fedavg", "lora"]}),
        ('min_count = "5"\napprove = "yes"', {"approve": True, "min-count": 5}),
        ("weights = []", {"weights": []}),
    ],
)
def test_a_policy_is_read_as_people_type_it(text, expected):
    Path("policy.toml").write_text(text)
    assert read_policy(Path("policy.toml")).as_written() == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('method = ["fedavg"]', "no key 'method'. Did you mean 'methods'?"),
        ('[policy]\nmethods = ["fedavg"]', "Remove the line [policy]"),
        ('methods = ["fedagv"]', "unknown method 'fedagv'. Did you mean 'fedavg'?"),
        ("min-count = 2.5", "min-count = 2.5 should be a valid integer"),
        ("min-count = 5\nmin_count = 1", "twice"),
        ("approve = 5", "approve = 5"),
        ("# approve = true", "is empty, so it would restrict nothing"),
    ],
)
def test_a_mistake_in_a_policy_stops_the_site(text, cause):
    Path("policy.toml").write_text(text)
    command("provision", "--host", "127.0.0.1", "--port", 9, "--sites", "a", "--out", "kits")
    status, _, errors = command("site", "kits/a", "--data", "x", "--policy", "policy.toml")
    assert (status, cause in errors) == (2, True), errors
