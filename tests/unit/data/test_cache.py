import os
import shutil
from pathlib import Path

from PIL import Image
from samples import command, flags, said, split_of, write_classes


def test_decoded_images_reach_the_disk_before_their_index_does(tiny, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    command("data", *flags(tiny), "--cache-dir", "cache", "--json")
    pixels, index = (next(Path("cache").rglob(n)).stat().st_ino for n in ("pixels.u8", "index.*"))
    assert synced.index(pixels) < synced.index(index)


def test_a_changed_file_invalidates_the_cache_and_an_unchanged_one_is_not_decoded(
    tmp_path, monkeypatch
):
    def pixels():
        return split_of(data="data", clients=2).clients["c00"]["train"].cache.pixels[0].copy()

    write_classes(tmp_path / "data")
    assert pixels().any()
    Image.new("RGB", (8, 8)).save("data/bar/0.png")
    assert not pixels().any()
    monkeypatch.setattr("fl_sim.data.sources.examples.decode", None)
    assert not pixels().any()


def test_a_disk_too_small_for_the_cache_is_refused_before_it_fills(monkeypatch):
    write_classes(Path("data"), each=200)
    usage = shutil.disk_usage(".")._replace(free=600 * 8 * 8 * 3 - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    status, _, errors = command("data", "--data", "data", "--cache-dir", "cache")
    assert status == 2 and "`cache-dir`" in errors
    assert not list(Path("cache").rglob("pixels.u8"))
    usage = usage._replace(free=usage.free + 1)
    assert command("data", "--data", "data", "--cache-dir", "cache", "--json")[0] == 0


FEW = {"clients": 2, "partition": "iid", "min_samples": 1}


def test_a_stray_file_discards_no_decoded_image():
    write_classes(Path("scans"))
    first = split_of(data="scans", **FEW).clients["c00"]["train"].cache
    Path("scans/bar/.DS_Store").write_bytes(b"\0")
    Path("scans/notes.txt").write_text("")
    second = split_of(data="scans", **FEW)
    assert second.clients["c00"]["train"].cache.folder == first.folder and first.is_whole()
    assert "1 of type .txt" in said(second)
