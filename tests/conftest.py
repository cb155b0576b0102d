import gc
import logging
import os
import random
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import settings

from fl_sim.engines.processes import QUIET
from fl_sim.methods.registry import METHODS

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
os.environ.update(QUIET, HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
os.environ.pop("RAY_ADDRESS", None)


def pytest_configure(config):
    # Test processes that run side by side inherit this, or their idle threads spin on each other.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    gc.freeze()  # or the collector visits all of PyTorch's objects again and again


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def reports_on_request(request, monkeypatch):
    """Drawing takes longer than a tiny run, so only tests marked `report` wait for it."""
    if not request.node.get_closest_marker("report"):
        monkeypatch.setattr("fl_sim.launcher._write_report", lambda _: None)


@pytest.fixture(autouse=True)
def plots_on_request(request, monkeypatch):
    """Every figure is built, but only tests marked `plots` wait for it to be rendered."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture(autouse=True)
def plain_logger():
    """A command run in this process leaves its handler on the logger, which hides `caplog`."""
    yield
    logger = logging.getLogger("fl_sim")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """An .npz file of 96 small images in three classes."""
    from samples import write_npz

    return str(write_npz(tmp_path_factory.mktemp("data") / "shapes.npz"))


@pytest.fixture(scope="session")
def domains(tmp_path_factory):
    """<domain>/<class>/ folders: four domains of 24 images."""
    from samples import write_domains

    return str(write_domains(tmp_path_factory.mktemp("data") / "domains"))


@pytest.fixture(scope="session")
def patients(tmp_path_factory):
    """A manifest of 288 images of 96 patients, on the sites a and b."""
    from samples import write_patients

    return write_patients(tmp_path_factory.mktemp("data") / "scans", 96)


@pytest.fixture
def tiny(shapes, tmp_path):
    """Settings for a run that takes a fraction of a second."""
    from samples import TINY

    return {**TINY, "data": shapes, "clients": 3, "out": str(tmp_path / "run")}


@pytest.fixture(params=METHODS)
def each_method(request, tiny):
    from samples import A2XP_ARGS

    arguments = {"a2xp": A2XP_ARGS, "meta-prompt": "head_rounds=1,expert_steps=2"}
    return tiny | {
        "partition": "iid",
        "method": request.param,
        "method_args": arguments.get(request.param, ""),
    }


@pytest.fixture
def tiny_a2xp(domains, tmp_path):
    from samples import TINY_A2XP

    return {**TINY_A2XP, "data": domains, "out": str(tmp_path / "run")}


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """A folder of multi-label images on three sites, with their manifests."""
    from multi_label_scans import write_scans

    return write_scans(tmp_path_factory.mktemp("scans"))


@pytest.fixture
def multi(scans):
    """Settings for a tiny multi-label run."""
    from samples import TINY

    data = {"data": scans / "all.csv", "task": "multi-label", "partition": "domain"}
    return TINY | data | {"out": "run"}


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Settings for a tiny network whose weights come from a file."""
    from samples import TINY, write_tiny_weights

    weights = write_tiny_weights(tmp_path_factory.mktemp("weights") / "tiny.safetensors")
    return TINY | {"model": "vit_mini", "weights": weights, "mean": 0.5, "std": 0.5}


@pytest.fixture
def hub(monkeypatch):
    """A repository someone/model, in Transformers' form, behind a mock of the hub's client."""
    from networks import write_repository

    download = "fl_sim.models.locations.hf_hub_download"
    monkeypatch.setattr(download, lambda _, name: str(Path("hub", name)))
    return write_repository(Path("hub"))


@pytest.fixture
def machine(monkeypatch):
    """A function that writes control groups' files under a root of its own, with 64 GiB."""
    monkeypatch.setattr("fl_sim.utils.resource_limits.ROOT", Path("root"))
    memory = psutil.virtual_memory()._replace(total=64 * 2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    for name in ("CPUS_PER_TASK", "CPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)

    def write(groups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            Path("root", name).parent.mkdir(parents=True, exist_ok=True)
            Path("root", name).write_text(f"{text}\n")

    return write


@pytest.fixture
def traffic(monkeypatch):
    """Every message of an inline run, with the tensors in it or in the files that it refers to."""
    from wiretap import tap

    return tap(monkeypatch)


@pytest.fixture
def programs(tmp_path):
    from processes import Programs

    yield (started := Programs(tmp_path))
    started.stop()


@pytest.fixture
def flower(programs):
    """An environment for plain `flwr run`. Its home has a short path, for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        yield programs.flower_environment(home)
        programs.stop()


@pytest.fixture
def sites(monkeypatch):
    """Three sites, a, b and c, whose state and data/ are in the working folder."""
    from local_sites import NODES, LocalSites
    from samples import write_domains

    write_domains(Path("data"), NODES)
    return LocalSites(monkeypatch)


@pytest.fixture
def seeded_noise(monkeypatch):
    """Real sites draw their noise from a seed, so that a test of it repeats."""
    source = SimpleNamespace(urandom=random.Random(0).randbytes)
    for module in ("privacy_budget", "stored_replies"):
        monkeypatch.setattr(f"fl_sim.site.{module}.os", source)
