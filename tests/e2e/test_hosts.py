"""Several hosts, as network namespaces on a bridge of their own. As root: scripts/test -m slow"""

import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import wait_for
from safetensors.numpy import load_file
from samples import (
    A2XP_ARGS,
    FL_SIM,
    PREFIX_ARGS,
    TINY,
    command,
    flags,
    metrics,
    outcome,
    write_domains,
)

import fl_sim

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"
    ),
]
SITES = ("a", "b", "c")
ADDRESSES = {host: f"10.77.0.{number}" for number, host in enumerate(("server", *SITES), 1)}


@pytest.fixture
def on(programs):
    """For each host, the words that run a command on it."""
    names = {host: f"fl{uuid.uuid4().hex[:6]}-{host}" for host in ("switch", *ADDRESSES)}

    def ip(host, words):
        subprocess.run(["ip", "-n", names[host], *words.split()], check=True)

    try:
        for name in names.values():
            subprocess.run(["ip", "netns", "add", name], check=True)
        ip("switch", "link add lan up type bridge")
        for host, address in ADDRESSES.items():
            peer = f"peer name eth0 netns {names[host]}"
            ip(
                "switch",
                f"link add name to-{host} up master lan type veth {peer}",
            )
            for words in (
                f"address add {address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                ip(host, words)
        yield {host: ["ip", "netns", "exec", name] for host, name in names.items()}
    finally:
        programs.stop()
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name], check=False)


class Federation:
    def __init__(self, programs, on, sites):
        self.programs, self.on = programs, on
        self.data = write_domains(Path("data").absolute(), [*sites, "unseen"])
        command(
            "provision",
            "--host",
            ADDRESSES["server"],
            "--port",
            8443,
            "--sites",
            ",".join(sites),
            "--out",
            "kits",
        )
        self.running = {host: self.start(host) for host in ("server", *sites)}

    def start(self, host):
        words = (
            ["serve", "kits/server"]
            if host == "server"
            else ["site", f"kits/{host}", "--data", self.data / host]
        )
        return self.programs.start([*self.on[host], *FL_SIM, *words])

    def run_words(self, settings):
        return [*self.on["server"], *FL_SIM, "run", *flags(settings), "--federation", "kits/server"]


def test_three_sites_over_tls_reach_the_simulations_bits_with_fedperfix_and_a2xp(programs, on):
    federation = Federation(programs, on, SITES)
    a2xp = {"method": "a2xp", "method_args": A2XP_ARGS | {"head_rounds": 1}, "rounds": 1}
    prefix = a2xp | {"method_args": PREFIX_ARGS}
    for name, own in {"fedperfix": {}, "a2xp": a2xp, "prefix-experts": prefix}.items():
        settings = TINY | own | {"data": federation.data, "target": "unseen"}
        programs.finish(federation.run_words(settings | {"out": name}))
        fl_sim.run(**settings, partition="domain", out=f"{name}-simulated")
        assert outcome(name, states=False) == outcome(f"{name}-simulated", states=False)


def test_a_killed_site_rejoins_with_its_state_and_a_killed_server_resumes(programs, on):
    federation = Federation(programs, on, SITES[:2])
    settings = TINY | {
        "method": "faulty:FaultyLocal",
        "method_args": "clients=none",
        "rounds": 5,
        "eval_every": 9,
        "round_timeout": 90,
        "out": "real",
    }
    run = programs.start(federation.run_words(settings))

    def committed():
        assert run.poll() is None, run.log.read_text()
        return metrics("real") if Path("real/metrics.jsonl").exists() else []

    wait_for(committed, 600)
    wait_for(lambda: Path("kits/b/state/flower.log").read_text().count("Receiving: train") == 2)
    federation.running["b"].kill()
    wait_for(lambda: len(committed()) >= 2)
    federation.start("b")
    federation.running["server"].kill()
    federation.running["server"].wait()
    federation.start("server")
    assert run.wait(900) == 0, run.log.read_text()
    assert "Restarting the engine" in run.log.read_text()
    rounds = [record["round"] for record in metrics("real") if "b" in record["trained"]]
    assert (rounds[0], rounds[-1], 2 in rounds) == (1, 5, False)

    # A simulation in which b misses round 2 gives b the same model only if its state survived.
    assert rounds == [1, 3, 4, 5]
    missing = {
        "method": "faulty:FaultyLocal",
        "method_args": "clients=b",
        "data": federation.data,
        "target": "unseen",
    }
    fl_sim.run(**settings | missing | {"out": "simulated"}, partition="domain")
    for site in "ab":
        (state,) = Path(f"kits/{site}/state/runs").glob("*/state-*")
        np.testing.assert_equal(
            load_file(state), load_file(f"simulated/clients/{site}/{state.name}")
        )
    assert json.loads(Path("real/summary.json").read_text())["status"] == "completed"


def start_cluster(programs, on, flower, gpus=0):
    del flower["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    head = f"{ADDRESSES['server']}:6379"
    for host, role in (
        ("server", ["--head", "--port=6379", "--include-dashboard=false", "--num-gpus=0"]),
        ("a", [f"--address={head}", f"--num-gpus={gpus}"]),
    ):
        node = [
            f"--node-ip-address={ADDRESSES[host]}",
            "--num-cpus=1",
            "--object-store-memory=100000000",
        ]
        programs.finish([*on[host], "ray", "start", *role, *node], env=flower)
    return head


def test_a_ray_cluster_of_two_nodes_gives_the_single_nodes_result(
    programs, on, flower, tiny, tmp_path
):
    head = start_cluster(programs, on, flower)
    settings = tiny | {"method": "faulty:Witness", "method_args": f"cue={tmp_path / 'seen'}"}
    programs.finish(
        [*on["server"], *FL_SIM, "run", *flags(settings | {"engine": "ray"}), "--ray-address", head]
    )
    assert len(set((tmp_path / "seen").read_text().split())) == 2
    fl_sim.run(**settings | {"out": "single"})
    assert outcome("run") == outcome("single")


def test_clients_go_to_the_node_that_declares_a_gpu(programs, on, flower, tiny, tmp_path):
    """The GPU is only declared, so on a machine without one the workers still use its CPU."""
    head = start_cluster(programs, on, flower, gpus=1)
    given = tiny | {"method": "faulty:Witness", "method_args": f"cue={tmp_path / 'seen'}"}
    given |= {"engine": "ray", "device": "auto", "ray_address": head}
    output = programs.finish([*on["server"], *FL_SIM, "run", *flags(given)])
    of_node = programs.finish([*on["a"], "readlink", "/proc/self/ns/net"])
    assert set((tmp_path / "seen").read_text().split()) == {of_node.strip()}
    assert "workers: 1 on the " in output
    assert ("PyTorch finds none in the workers" in output) != torch.cuda.is_available()
