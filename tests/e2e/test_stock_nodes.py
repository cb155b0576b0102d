"""A SuperLink and SuperNodes that a team has started itself."""

from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping
from processes import wait_for
from samples import ROOT, TINY, command, metrics, outcome, run_config, write_domains

import fl_sim
from fl_sim.client_app import app
from fl_sim.engines.inline import InlineGrid
from fl_sim.engines.processes import free_port, is_listening
from fl_sim.models.devices import preserve_torch_state
from fl_sim.server_app import app as server_app
from fl_sim.strategies import FedPerfix


class Nodes(InlineGrid):
    def __init__(self, *configs):
        super().__init__()
        self.configs = dict(enumerate(configs, 11))

    def get_node_ids(self):
        return list(self.configs)

    def pull_messages(self, message_ids):
        messages = [self._waiting.pop(one) for one in message_ids]
        return [
            app(one, Context(0, 0, self.configs[one.metadata.dst_node_id], RecordDict(), {}))
            for one in messages
        ]


@pytest.fixture
def data(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").absolute()))
    monkeypatch.setattr("fl_sim.server_app.show_log", lambda _: None)
    monkeypatch.setattr("fl_sim.reports.run_report.write_run_report", lambda _: None)
    return write_domains(Path("data").absolute(), "ab")


def flwr_run(grid, **settings):
    with preserve_torch_state():
        server_app(grid, Context(0, 0, {}, RecordDict(), TINY | {"out": "real"} | settings))


def simulated(data, **settings):
    fl_sim.run(**TINY | settings, data=data, partition="domain", out="simulated")
    return outcome("simulated", states=False)


def test_a_node_that_comes_back_under_a_new_id_in_mid_run_is_the_same_site(data, monkeypatch):
    grid = Nodes({"data": "data/a", "partition-id": 0}, {"data": "data/b", "state": "of-b"})

    def restarting(self, ids, pull=Nodes.pull_messages):
        replies = pull(self, ids)
        if Path("real/metrics.jsonl").exists() and 12 in self.configs:
            self.configs[99] = self.configs.pop(12)
        return replies

    monkeypatch.setattr(Nodes, "pull_messages", restarting)
    flwr_run(grid, rounds=4)
    assert 99 in grid.configs
    assert outcome("real", states=False) == simulated(data, rounds=4)
    assert command("export", "of-b", "--out", "model")[0] == 0


def test_an_exported_strategy_trains_the_nodes_own_images_inside_a_wrapper(data):
    grid = Nodes({"data": "data/a", "state": "of-a"}, {"data": "data/b"})
    with preserve_torch_state():
        strategy = FedPerfix(grid=grid, **TINY, out="real")
        strategy.start(grid, strategy.initial_arrays, strategy.num_rounds)
        assert outcome("real", states=False) == simulated(data)
        assert command("export", "of-a", "--out", "model")[0] == 0
        assert fl_sim.load("model").description.finished
        strategy = FedPerfix(grid=grid, **TINY, out="clipped")
        wrapper = DifferentialPrivacyServerSideFixedClipping(strategy, 0, 0.01, 2)
        result = wrapper.start(grid, strategy.initial_arrays, 1)
    steps = [
        one.numpy() - result.arrays[key].numpy() for key, one in strategy.initial_arrays.items()
    ]
    assert 0.003 < np.sqrt(sum(np.square(step).sum() for step in steps)) <= 0.01001


def test_a_strategy_without_the_grid_is_told_to_take_it(data):
    strategy = FedPerfix(**TINY, clients=2, out="real")
    with pytest.raises(fl_sim.InputError, match="grid=grid"):
        strategy.start(Nodes({"data": "data/a"}), strategy.initial_arrays, 1)


@pytest.mark.parametrize(
    ("second", "settings", "cause"),
    [
        ({}, {}, "1 of the 2 SuperNodes have no `data`"),
        ({"data": "data/b", "name": "A", "state": "x"}, {}, "2 SuperNodes call themselves 'a'"),
        ({"data": "data/b", "polcy": "x"}, {}, "Did you mean 'policy'"),
        ({"data": "data/b", "policy": "policy.toml"}, {}, "site 'b' cannot take part: .* policy"),
        ({"data": "data/b"}, {"clients": 3, "site-timeout": 0.01}, "2 of 3 nodes connected"),
    ],
)
def test_mistakes_in_the_nodes_name_their_cause(data, second, settings, cause):
    Path("policy.toml").write_text('methods = ["fedavg"]')
    with pytest.raises((fl_sim.InputError, fl_sim.RunError), match=cause):
        flwr_run(Nodes({"data": "data/a"}, second), **settings)


@pytest.mark.slow
def test_two_stock_supernodes_train_under_flwr_run_and_keep_their_state_over_a_restart(
    programs, flower, data
):
    port, environment = free_port(), flower | {"XDG_STATE_HOME": str(Path("state").absolute())}
    (config := Path(flower["FLWR_HOME"], "config.toml")).parent.mkdir()
    config.write_text(f'[superlink.ours]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    local = ["--insecure", "--host", "127.0.0.1", "--port"]
    programs.start(["flower-superlink", *local, port], env=environment)
    wait_for(lambda: is_listening(port))
    for rounds in (1, 2):
        nodes = [
            programs.start(
                [
                    *("flower-supernode", *local, free_port(), "--superlink", f"127.0.0.1:{port}"),
                    *("--node-config", f'data="{data / name}"'),
                ],
                env=environment,
            )
            for name in "ab"
        ]
        given = TINY | {"rounds": rounds, "clients": 2, "out": Path("real").absolute()}
        words = ["flwr", "run", ".", "ours", "--stream", "-c", run_config(given)]
        output = programs.finish(words, cwd=ROOT, env=environment)
        assert "mean client accuracy" in output and len(metrics("real")) == rounds, output
        for node in nodes:
            node.terminate()
            node.wait(60)
    fl_sim.run(**TINY | {"rounds": 1}, data=data, partition="domain", out="simulated")
    assert outcome("real", states=False) == simulated(data)
