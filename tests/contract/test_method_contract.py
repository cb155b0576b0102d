"""What must hold for every method, built in or a user's."""

from types import SimpleNamespace

import pytest
import torch
from samples import A2XP_ARGS, ROOT, TINY, TINY_RESNET, outcome, private, shared
from wiretap import tap

import fl_sim
from fl_sim.client import runtime
from fl_sim.methods.registry import METHODS, create_runner
from fl_sim.runs.folder import RunFolder
from fl_sim.training.model_runner import ModelRunner

ARGUMENTS = {
    "a2xp": A2XP_ARGS,
    "meta-prompt": {"head_rounds": 1, "expert_steps": 2},
    "partial": {"layers": "norm,head"},
}
UPLOAD_THEIR_OWN = ("fedamp",)
NEED_ATTENTION = ("fedperfix", "vanilla-attention", "lora", "ffa-lora", "fedsa-lora")
RESNET_MARKS = {"fedbn": ()} | dict.fromkeys(("fedavg", "apfl", "fedamp"), pytest.mark.long)
CASES = [
    *((method, "vit") for method in [*METHODS, "fedprox:FedProx"]),
    *(
        pytest.param((method, "resnet"), marks=RESNET_MARKS.get(method, pytest.mark.slow))
        for method in METHODS
        if not method.startswith(NEED_ATTENTION)
    ),
]


@pytest.fixture(params=CASES, ids="-on-".join, scope="module")
def settings(request, domains):
    method, model = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "clients")
        yield {
            **TINY,
            **(TINY_RESNET if model == "resnet" else {}),
            "method": method,
            "method_args": ARGUMENTS.get(method, {}),
            "data": domains,
            "partition": "domain",
            "fraction": 0.75,
            "rounds": 3,
            "out": "run",
        }


@pytest.fixture(scope="module")
def baseline(settings, tmp_path_factory):
    """One run, with its messages and each client's tensors before and after each training."""
    out, trainings, train = tmp_path_factory.mktemp("baseline") / "run", [], ModelRunner.train

    def tensors(runner):
        return {name: tensor.clone() for name, tensor in runner.model.state_dict().items()}

    def watched(runner, client, round_info, data, *rest):
        before = tensors(runner)
        trained = train(runner, client, round_info, data, *rest)
        trainings.append((client, before, tensors(runner)))
        return trained

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fl_sim.launcher._write_report", lambda _: None)
        patch.setattr(ModelRunner, "train", watched)
        traffic = tap(patch)
        summary = fl_sim.run(**settings | {"out": out})
    plan = RunFolder(out).read_plan()
    return SimpleNamespace(out=out, plan=plan, summary=summary, traffic=traffic, seen=trainings)


def test_private_and_frozen_tensors_are_in_no_message_nor_in_a_file_that_one_refers_to(baseline):
    plan, summary, traffic = baseline.plan, baseline.summary, baseline.traffic
    assert not summary["left_out"]
    travelled = [tensors for one in traffic for tensors in (one.down, *one.up.values())]
    assert {name for tensors in travelled for name in tensors} <= set(plan.names("shared"))
    assert set(shared(baseline.out)) == set(plan.names("shared"))
    stored = [private(baseline.out, client) for client in summary["clients"]]
    assert all(set(state) == set(plan.names("private")) for state in stored)
    # Nor under another name.
    secrets = {
        t.numpy().tobytes() for state in stored for t in state.values() if len(t.unique()) > 1
    }
    sent = {tensor.tobytes() for tensors in travelled for tensor in tensors.values()}
    assert bool(secrets & sent) == (plan.settings.method in UPLOAD_THEIR_OWN)
    assert summary["bytes_up"] == sum(
        t.nbytes for one in traffic for up in one.up.values() for t in up.values()
    )
    assert summary["bytes_down"] == sum(
        t.nbytes * len(one.task["versions"]) for one in traffic for t in one.down.values()
    )


def test_frozen_tensors_never_change_and_state_survives_between_rounds(baseline):
    plan, seen = baseline.plan, baseline.seen
    fresh = create_runner(plan.job, torch.device("cpu"))
    initial, latest = fresh.model.state_dict(), {}
    for client, before, after in seen:
        assert any(not torch.equal(before[name], after[name]) for name in before)
        for name in plan.names("frozen"):
            assert torch.equal(after[name], initial[name])
        for name in plan.names("private"):
            assert torch.equal(before[name], latest.get(client, initial)[name])
        latest[client] = after
    assert len(seen) > len(latest)


@pytest.mark.long
def test_neither_evaluation_nor_a_warm_model_alters_any_state(
    settings, baseline, tmp_path, monkeypatch
):
    serve = runtime._serve

    def on_a_new_model(task, *arguments):
        if task.kind == "train":
            runtime.drop_cached_runner()
        return serve(task, *arguments)

    monkeypatch.setattr(runtime, "_serve", on_a_new_model)
    fl_sim.run(**{**settings, "eval_every": 100, "out": tmp_path / "rarely"})
    often, rarely = outcome(baseline.out), outcome(tmp_path / "rarely")
    assert often["tensors"] == rarely["tensors"]
    assert often["summary"]["clients"] == rarely["summary"]["clients"]


@pytest.mark.long
def test_an_interrupted_run_resumes_to_the_same_bits(settings, tmp_path, monkeypatch):
    settings = {**settings, "augment": "crop-flip"}
    fl_sim.run(**settings)
    commit, attempts = RunFolder.commit, []

    def dying_once_in_each_round(folder, state):
        if state.round and state.round not in attempts:
            attempts.append(state.round)
            raise KeyboardInterrupt  # after the clients have stored their new state
        commit(folder, state)

    monkeypatch.setattr(RunFolder, "commit", dying_once_in_each_round)
    again = {**settings, "out": tmp_path / "again"}
    for _ in outcome(settings["out"])["metrics"]:
        with pytest.raises(KeyboardInterrupt):
            fl_sim.run(**again)
    fl_sim.run(**again)
    assert outcome(again["out"]) == outcome(settings["out"])
