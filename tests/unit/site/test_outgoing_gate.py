import json
import typing
from pathlib import Path

import numpy as np
from hostile import Operator, weights_for, write_site

from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.messages import ClientResult, SiteInfo
from fl_sim.protocol.plan import SplitSizes
from fl_sim.protocol.privacy import NoisedSizes
from fl_sim.protocol.record import Record
from fl_sim.site import outgoing_gate as gate
from fl_sim.site.policy import read_policy

POLICY = {"epsilon": 10**6}


def test_a_network_that_fails_on_any_image_fails_whether_or_not_a_patient_is_drawn(monkeypatch):
    def fail(*_):
        raise RuntimeError("shapes cannot be multiplied")

    operator = Operator(write_site("scans"), epsilon=8)
    job = operator.join(method="fedavg")
    for file in Path("scans").glob("*.png"):
        file.write_bytes(b"no image")
    monkeypatch.setattr("fl_sim.training.data_loader.BatchLoader.images", fail)
    for kind in ("train", "evaluate"):
        assert operator.ask(kind, job, weights_for(job))[0]["error"] == gate.FIXED_ERROR


def records_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Record):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from records_in(argument)


def fields_without_a_rule(record):
    for name, field in record.model_fields.items():
        rule = gate.RULES.get(record, {}).get(name)
        if rule is None:
            yield f"{record.__name__}.{name}"
        elif rule is not gate.Rule.WITHHELD:
            for inner in records_in(field.annotation):
                yield from fields_without_a_rule(inner)


def test_every_field_of_a_reply_has_a_rule_in_the_gate():
    assert list(fields_without_a_rule(ClientResult)) == []
    assert all(rules.keys() == kind.model_fields.keys() for kind, rules in gate.RULES.items())


def test_a_field_without_a_rule_is_found_by_that_test_and_is_withheld(monkeypatch):
    monkeypatch.delitem(gate.RULES[SiteInfo], "layout")
    assert list(fields_without_a_rule(ClientResult)) == ["SiteInfo.layout"]
    report = ClientResult(client="a", site_info=SiteInfo(layout="secret", code="public"))
    sent, _ = gate.outgoing(report, {}, read_policy(POLICY), [])
    assert (sent.site_info.layout, sent.site_info.code) == ("", "public")


def test_the_gate_withholds_what_is_exact_and_what_is_noised_but_was_not_charged():
    sizes, tensors = NoisedSizes(train=9, val=2, test=3, noise=6), {"w": np.ones(1)}
    site_info = SiteInfo(split_sizes=SplitSizes(n_train=7), images="hash", grey_span=3, sizes=sizes)
    evaluation = Evaluation(test={"accuracy": 50, "loss": 1}, warning="odd", observed={"x": [1]})
    report = ClientResult(
        client="a", loss=1, peak_memory=9, site_info=site_info, evaluation=evaluation
    )

    def leaving(charges, **policy):
        sent, upload = gate.outgoing(report, tensors, read_policy(POLICY | policy), charges)
        return json.loads(sent.model_dump_json(exclude_defaults=True)), list(upload)

    assert leaving([]) == ({"client": "a", "survey": {}, "evaluation": {}}, [])
    assert leaving(["id"])[0]["survey"] == {"sizes": sizes.model_dump(exclude={"unpaid"})}
    assert set(leaving([], exact_scores=True)[0]["evaluation"]) == {"test", "warning"}
