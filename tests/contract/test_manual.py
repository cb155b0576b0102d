import re
import tomllib

from samples import ROOT

from fl_sim.settings.fields import Settings, keys_where
from fl_sim.settings.spelling import dashed


def test_flwr_run_and_the_manual_know_every_key():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    assert set(declared) == {dashed(key) for key in keys_where(lambda tags: not tags.launcher)}
    assert set(map(dashed, Settings.model_fields)) <= set(
        re.findall(r"`([a-z-]+)`", (ROOT / "docs/settings.md").read_text())
    )


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}

    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "docs").rglob("*.ipynb")]
    links = [
        (page, (page.parent / file if file else page), anchor)
        for page in pages
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 100
    assert [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


def test_every_path_that_the_manual_gives_for_code_exists():
    text = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    paths = set(re.findall(r"`((?:\w+/)+\w+\.py)`", text))
    assert len(paths) > 20
    assert [
        path for path in paths if not ((ROOT / path).exists() or (ROOT / "fl_sim" / path).exists())
    ] == []
