import stat
import subprocess
from pathlib import Path

import pytest
from samples import command, provision


def test_private_keys_are_for_their_owner_alone_and_each_kit_has_only_its_own():
    keys = {
        str(p.relative_to("kits")): stat.S_IMODE(p.stat().st_mode)
        for p in provision().relative_to(Path.cwd()).rglob("*.*")
        if b"PRIVATE KEY" in p.read_bytes()
    }
    assert keys == dict.fromkeys(
        ["server/authority.key", "server/server.key", "a/site.key", "b/site.key"], 0o600
    )


def test_git_leaves_kits_alone():
    provision()
    Path("notes.txt").touch()
    subprocess.run(["git", "init", "--quiet"], check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"], text=True) == "?? notes.txt\n"


def test_adding_and_revoking_a_site_leaves_the_others_keys_alone():
    before = (provision() / "a/site.key").read_bytes()
    assert command("provision", "--sites", "a,c", "--revoke", "b", "--out", "kits")[0] == 0
    assert sorted(path.stem for path in Path("kits/server/sites").iterdir()) == ["a", "c"]
    assert Path("kits/a/site.key").read_bytes() == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("provision --sites ../x --out kits", "cannot name a site"),
        ("provision --sites server --out kits", "cannot name a site"),
        ("provision --sites A --out kits", "differ only in case"),
        ("provision --revoke z --out kits", "not a site"),
        ("provision --host elsewhere --out kits", "is for 127.0.0.1:9000"),
        ("provision --sites a --out new", "needs --host"),
        ("serve kits/a", "needs a server kit"),
        ("site kits --data x", "not a kit"),
        ("site kits/a --data nowhere", "does not exist"),
        ("run --federation kits/server --method-args depth=99", "attention layers"),
    ],
)
def test_mistakes_name_their_cause(words, cause):
    provision()
    status, _, errors = command(*words.split())
    assert status == 2
    assert cause in errors
