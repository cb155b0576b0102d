"""Kits, the checks on what sites send, and a real federation on loopback."""

import http.client
import json
import shutil
import ssl
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
from clinic import export, rows_where, write_clinic
from processes import wait_for
from safetensors.numpy import load_file
from samples import (
    FL_SIM,
    ROOT,
    TINY,
    TINY_RESNET,
    command,
    flags,
    outcome,
    provision,
    read_csv,
    write_domains,
)

import fl_sim
from fl_sim.deployment.proxy import KEY_HEADER, key_header
from fl_sim.engines.processes import free_port, is_listening
from fl_sim.io.files import read_json

HIDDEN_ROUTES = [
    "/v1/control/list-nodes",
    "/v1/runtime/acquire-task",
    "/v1/fleet/register-node",
    "/v1/fleet/../control/list-nodes",
    "/v1/fleet/%2e%2e/control/list-nodes",
    "/v1/fleet/get-run/..%2f..%2fcontrol/list-nodes",
    "/v1/fleet/get-run?/../../control/list-nodes",
    "//v1/control/list-nodes",
    "/V1/CONTROL/list-nodes",
    "/v1/fleet/get-run;/v1/control/list-nodes",
    "/health",
    "/docs",
]
HOST_CHECKS = """
import logging, random, runpy, signal, sys, numpy, torch, clients
def process_state():
    return (logging.root.handlers[:], logging.root.level, signal.getsignal(2), signal.getsignal(15),
            random.getstate(), numpy.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(), torch.get_num_threads())
torch.set_num_threads(3)
before = process_state()
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0])
assert clients.OURS and "ray" not in sys.modules and process_state() == before
"""


def post(port, path, context, key=""):
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=30)
    connection.request("POST", path, b"", {KEY_HEADER: key, "content-type": "application/protobuf"})
    return connection.getresponse().status


@pytest.mark.engine
@pytest.mark.long
def test_the_public_port_admits_provisioned_sites_to_the_fleet_routes_and_nothing_else(
    programs, shapes
):
    kits = provision(port=(port := free_port()))
    stranger = provision("others", port=port)
    programs.start([*FL_SIM, "serve", kits / "server"])
    wait_for(lambda: is_listening(port))
    trust, key = (
        ssl.create_default_context(cafile=kits / "a/authority.crt"),
        key_header((kits / "server/sites/a.pub").read_bytes()),
    )
    control = json.loads((kits / "server/serving.json").read_text())["port"]
    assert post(control, HIDDEN_ROUTES[0], trust) == 200  # it does answer on loopback
    assert {route: post(port, route, trust, key) for route in HIDDEN_ROUTES} == dict.fromkeys(
        HIDDEN_ROUTES, 404
    )
    assert (
        post(port, "/v1/fleet/pull-messages", trust, key) == 401
    )  # naming a key is not holding it
    plain = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    with pytest.raises((http.client.HTTPException, OSError)):
        plain.request("POST", "/v1/fleet/pull-messages")
        plain.getresponse()

    def refusal(kit):
        status, _, errors = command("site", kit, "--data", shapes)
        assert status == 1
        return errors

    assert "not the one that this kit's authority certified" in refusal(stranger / "a")
    shutil.copy(kits / "a/authority.crt", stranger / "a")
    assert "unknown or revoked" in refusal(stranger / "a")
    command("provision", "--revoke", "b", "--out", kits)
    wait_for(lambda: "b" not in json.loads((kits / "server/serving.json").read_text())["nodes"])
    assert "unknown or revoked" in refusal(kits / "b")
    status, _, errors = command("run", "--federation", kits / "server", "--site-timeout", 1)
    assert status == 1
    assert "did not connect within site-timeout (1 s): a" in errors


@pytest.mark.engine
@pytest.mark.long
def test_two_sites_on_loopback_reach_the_simulations_bits_and_take_their_models_home(
    programs, tmp_path
):
    # With a dozen test images, one tie in a histogram would be half a point of AUC.
    data = write_domains(tmp_path / "data", ["a", "b"], each=24)
    kits = provision(port=(port := free_port()))
    Path("clients").mkdir()
    Path("clients/__init__.py").write_text("OURS = True")
    server = programs.start([*FL_SIM, "serve", kits / "server"])
    wait_for(lambda: is_listening(port))
    site = programs.start([*FL_SIM, "site", kits / "a", "--data", data / "a", "--once"])
    host = programs.start(
        [sys.executable, "-c", HOST_CHECKS, ROOT / "clients/embed_site.py", kits / "b", data / "b"]
    )
    status, _, errors = command(
        "run", *flags(TINY), "--federation", kits / "server", "--out", "real"
    )
    assert status == 0, errors
    assert (site.wait(120), host.wait(120)) == (0, 0), host.log.read_text()
    server.terminate()
    assert server.wait(60) == 0
    assert not programs.alive()

    fl_sim.run(**TINY, data=data, partition="domain", out="simulated")
    assert outcome("real", states=False) == outcome("simulated", states=False)
    assert not Path("real/clients").exists()
    real, simulated = (read_json(Path(out, "summary.json")) for out in ("real", "simulated"))
    assert real["overall"]["auc"] == pytest.approx(simulated["overall"]["auc"], abs=0.5)
    for name in "ab":
        (own,) = (kits / name).glob("state/runs/*/predictions.csv")
        assert len(read_csv(own)) == real["clients"][name]["n_test"]
    assert command("export", kits / "a", "--out", "a")[0] == 0
    for name, folder in (("a", "a"), ("b", "personalized")):
        command("export", "simulated", "--client", name, "--out", f"expected-{name}")
        np.testing.assert_equal(
            *(load_file(f"{one}/model.safetensors") for one in (folder, f"expected-{name}"))
        )
    sent = [json.loads(line) for line in (kits / "a/state/sent.jsonl").read_text().splitlines()]
    assert [entry["kind"] for entry in sent] == [
        "describe",
        "join",
        *["train", "evaluate"] * 2,
        "finish",
    ]
    assert set(sent[2]["tensors"]) == set(load_file("real/shared.safetensors"))
    assert "train 2" in host.log.read_text()


@pytest.mark.engine
@pytest.mark.slow
def test_two_sites_on_loopback_describe_their_cohorts_and_score_a_model_as_a_simulation_does(
    programs,
):
    data, port = write_clinic("all.csv", range(160)), free_port()
    programs.start([*FL_SIM, "serve", (kits := provision(port=port)) / "server"])
    wait_for(lambda: is_listening(port))
    Path("policy.toml").write_text("evaluate = true\nstatistics = true")
    for name in "ab":
        own = rows_where(data, f"{name}.csv", lambda row, name=name: row["client"] == name)
        programs.start([*FL_SIM, "site", kits / name, "--data", own, "--policy", "policy.toml"])
    fl_sim.run(**TINY, method="fedavg", data=write_clinic("own.csv", range(500, 560)), out="own")
    model, reported = export("own", "model"), {"positive": "2,3,4", "subgroups": "sex"}

    status, printed, errors = command("data", "--federation", kits / "server", "--json")
    assert status == 0, errors
    for cohort in json.loads(printed)["cohort"].values():
        assert (cohort["patients"], cohort["images"]) == (80, 160)
        assert cohort["classes"] == dict.fromkeys("01234", 32)
    real = fl_sim.evaluate(model, **reported, federation=kits / "server", out="real")
    simulated = fl_sim.evaluate(model, **reported, data=data, out="simulated")
    assert real["overall"]["auc"][0] == pytest.approx(simulated["overall"]["auc"][0], abs=0.5)
    for score in ("sensitivity", "specificity"):
        assert real["positive"][score][0] == pytest.approx(simulated["positive"][score][0])
    assert real["subgroups"]["sex"]["F"]["images"] == simulated["subgroups"]["sex"]["F"]["images"]
    assert not Path("real/predictions.csv").exists()


OTHER_APP = """
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
server = ServerApp()
client = ClientApp()

@client.query()
def run(message, context):
    return Message(RecordDict(), reply_to=message)

@server.main()
def main(grid, context):
    sent = [Message(RecordDict(), node, "query") for node in grid.get_node_ids()]
    for reply in grid.send_and_receive(sent):
        print("ANSWER:", reply.error.reason if reply.has_error() else "it ran")
"""


def submit_another_app(programs, flower, kit):
    Path("other").mkdir()
    Path("other/other.py").write_text(OTHER_APP)
    project = (ROOT / "clients/own-server/pyproject.toml").read_text()
    project = project.replace("private_server:app", "other:server")
    Path("other/pyproject.toml").write_text(
        project.replace("fl_sim.client_app:app", "other:client")
    )
    (config := Path(flower["FLWR_HOME"], "config.toml")).parent.mkdir()
    config.write_text(
        f'[superlink.control]\naddress = "127.0.0.1:{read_json(kit / "serving.json")["port"]}"\n'
        f'root-certificates = "{kit / "authority.crt"}"\n'
    )
    return programs.finish(["flwr", "run", "other", "control", "--stream"], env=flower)


@pytest.mark.engine
@pytest.mark.slow
def test_sites_run_no_other_app_outlive_their_workers_and_stop_with_the_run(programs, flower):
    data, port = write_domains(Path("data").absolute(), ["a", "b"]), free_port()
    server = programs.start([*FL_SIM, "serve", (kits := provision(port=port)) / "server"])
    Path("policy.toml").write_text('methods = ["faulty:Stalling"]')
    words = ["site", kits / "a", "--data", data / "a", "--policy", "policy.toml"]
    a, asked = programs.start([*FL_SIM, *words]), []
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("PYTHONPATH", programs.environment["PYTHONPATH"])
        b = fl_sim.Site(kits / "b", data / "b", approve=lambda run: asked.append(run) or True)
        stack.enter_context(b)
        wait_for(lambda: command("status", kits / "server")[1].count("connected since") == 2)
        answers = submit_another_app(programs, flower, kits / "server")
        assert answers.count("ANSWER: this site runs only fl-sim's tasks") == 2, answers

        (cue := Path("cue").absolute()).touch()
        given = TINY | {"method": "faulty:Stalling", "method_args": f"clients=a,cue={cue}"}
        given |= {"rounds": 3, "eval_every": 9, "quorum": 1}
        words = [*FL_SIM, "run", *flags(given), "--federation", kits / "server", "--out", "real"]
        run = programs.start(words)
        stalled = psutil.Process(int(wait_for(cue.read_text)))
        assert "1 of 3  running" in command("status", kits / "server")[1]
        assert "running  " in command("status", kits / "a")[1].splitlines()[-1]
        assert command("stop", kits / "server")[0] == 0
        assert (run.wait(60), "stopped by `fl-sim stop`" in run.log.read_text()) == (1, True)
        with pytest.raises(fl_sim.RunError, match="stopped by the server's operator in round 2"):
            b.wait(60)
        wait_for(lambda: "stopped by the server's operator" in a.log.read_text())
        assert not stalled.is_running()

        b.stop()
        b.start()
        cue.write_text("")
        run = programs.start(words)
        psutil.Process(int(wait_for(cue.read_text))).kill()
        cue.unlink()
        assert (run.wait(60), "the site's worker died" in run.log.read_text()) == (1, True)
        fl_sim.run(**given, federation=kits / "server", out="real")
        assert b.wait(60).round == 3
    assert [request["settings"]["method"] for request in asked] == ["faulty:Stalling"]
    fl_sim.run(**given, data=data, partition="domain", out="simulated")
    assert outcome("real", states=False) == outcome("simulated", states=False)
    assert "the site b has left" in server.log.read_text()


@pytest.mark.slow
def test_two_sites_give_the_simulations_bits_under_a_rule_and_an_absent_one_catches_up(programs):
    data, kits = (
        write_domains(Path("data").absolute(), ["a", "b"]),
        provision(port=(port := free_port())),
    )
    programs.start([*FL_SIM, "serve", kits / "server"])
    wait_for(lambda: is_listening(port))

    def site(name, *words):
        return programs.start([*FL_SIM, "site", kits / name, "--data", data / name, *words])

    def both(name, **given):
        fl_sim.run(**TINY | given, federation=kits / "server", out=name)
        fl_sim.run(**TINY | given, data=data, partition="domain", out=f"{name}-simulated")
        assert outcome(name, states=False) == outcome(f"{name}-simulated", states=False)

    _, b = site("a"), site("b")
    both("scaffold", method="scaffold", aggregator="fedadam")
    both("fedamp", method="fedamp", rounds=3)
    lora = {"method": "lora", "head_init": "closed-form", "rounds": 1}
    both("lora", **lora)

    b.terminate()
    b.wait(60)
    longer = TINY | lora | {"rounds": 2, "federation": kits / "server", "out": "lora"}
    assert fl_sim.run(**longer, site_timeout=5)["clients_scored"] == 1
    b = site("b", "--once")
    assert fl_sim.run(**longer)["clients_scored"] == 2
    assert b.wait(120) == 0
    assert command("export", kits / "b", "--out", "model")[0] == 0
    assert (
        json.loads(Path("model/model.json").read_text()).items()
        >= {"round": 4, "finished": True}.items()
    )


@pytest.mark.slow
def test_a_comparison_on_real_sites_is_the_simulations_without_pooling(programs):
    data, port = write_domains(Path("data").absolute(), ["a", "b"], each=20), free_port()
    programs.start([*FL_SIM, "serve", (kits := provision(port=port)) / "server"])
    wait_for(lambda: is_listening(port))
    for name in "ab":
        programs.start([*FL_SIM, "site", kits / name, "--data", data / name])
    given = TINY | TINY_RESNET | {"rounds": 1, "local_epochs": 6}
    real = fl_sim.compare(**given, federation=kits / "server", out="real")
    simulated = fl_sim.compare(**given, data=data, partition="domain", out="simulated")
    assert real["winner"] == simulated["winner"] and "Pooling was not tried" in real["answer"][1]
    assert simulated["candidates"].keys() - real["candidates"].keys() == {"fedavg, pooled"}
    for name, one in real["candidates"].items():
        assert one["validation"] == simulated["candidates"][name]["validation"]
        assert one["test"][0] == pytest.approx(simulated["candidates"][name]["test"][0], abs=0.5)


@pytest.mark.slow
def test_sites_read_their_own_label_files_as_a_simulation_on_ray_reads_one(programs):
    data, port = write_domains(Path("data").absolute(), ["a", "b"]), free_port()
    findings = {"bar": "bar", "dot": "bar|dot", "ring": "No Finding"}
    rows = {
        name: "".join(
            f"{name}/{path.parent.name}/{path.stem},{findings[path.parent.name]},{name}\n"
            for path in (data / name).rglob("*.png")
        )
        for name in "ab"
    }
    programs.start([*FL_SIM, "serve", (kits := provision(port=port)) / "server"])
    wait_for(lambda: is_listening(port))
    for name in "ab":
        Path(f"{name}.csv").write_text(f"id,found in {name},site\n{rows[name]}")
        own = {
            "columns": f"path=id,label=found in {name}",
            "image_root": data,
            "task": "multi-label",
        }
        programs.start([*FL_SIM, "site", kits / name, "--data", f"{name}.csv", *flags(own)])
    given = TINY | {"task": "multi-label", "rounds": 1}
    fl_sim.run(**given, federation=kits / "server", out="real")
    Path("all.csv").write_text(f"id,found,site\n{rows['a']}{rows['b']}")
    given |= {"engine": "ray", "columns": "path=id,label=found,domain=site", "image_root": data}
    fl_sim.run(**given, data="all.csv", partition="domain", out="simulated")
    assert outcome("real", states=False) == outcome("simulated", states=False)


@pytest.mark.slow
def test_three_real_sites_mask_wait_for_a_killed_one_and_keep_their_noise_secret(programs):
    data, port = write_domains(Path("data").absolute(), "abc"), free_port()
    programs.start([*FL_SIM, "serve", (kits := provision(sites="a,b,c", port=port)) / "server"])
    everyone = [command("pin", kits / name)[1].split()[3] for name in "abc"]
    assert [command("pin", kits / name, *everyone)[0] for name in "abc"] == [0, 0, 0]

    def site(name):
        return programs.start([*FL_SIM, "site", kits / name, "--data", data / name])

    _, _, c = map(site, "abc")
    (cue := Path("cue").absolute()).touch()
    given = TINY | {"method": "faulty:Stalling", "method_args": f"clients=c,cue={cue}"}
    given |= {"rounds": 3, "secure_aggregation": True}
    run = programs.start(
        [*FL_SIM, "run", *flags(given), "--federation", kits / "server", "--out", "real"]
    )
    worker = psutil.Process(int(wait_for(cue.read_text)))
    c.kill()
    wait_for(lambda: not worker.is_running())
    cue.unlink()
    site("c")
    assert run.wait(300) == 0, run.log.read_text()
    assert "needs every site, and waits for c" in run.log.read_text()
    fl_sim.run(**given, data=data, partition="domain", out="simulated")
    assert outcome("real", states=False) == outcome("simulated", states=False)

    noisy = TINY | {"method": "closed-form", "epsilon": 3, "secure_aggregation": True}
    for out in ("first", "second"):
        fl_sim.run(**noisy, federation=kits / "server", out=out)
    first, second = (load_file(f"{out}/shared.safetensors") for out in ("first", "second"))
    assert (first["closed_form.sums"] != second["closed_form.sums"]).all()
    assert "privacy spent: epsilon 6," in command("status", kits / "c")[1]
