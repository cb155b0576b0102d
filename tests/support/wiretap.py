"""Records all that crosses the inline grid, without the product's own code for unpacking."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from fl_sim.engines import inline


@dataclass
class Exchange:
    task: dict
    down: dict
    up: dict
    reply_text: str

    @property
    def kind(self):
        return self.task["kind"]

    @property
    def phase(self):
        return (self.task["turn"] or {}).get("phase")


def tap(monkeypatch):
    exchanges, app = [], inline.app

    def listening(message, context):
        task = json.loads(message.content["task"]["json"])

        def opened(record):
            assert list(record) == ["file"]
            return load_file(
                Path(task["folder"]) / "exchange" / record["file"].numpy().tobytes().decode()
            )

        down = opened(message.content["arrays"]) if "arrays" in message.content else {}
        reply = app(message, context)
        assert set(message.content) <= {"task", "arrays"}
        assert list(reply.content.config_records) == ["reports"]
        assert not reply.content.metric_records
        up = {
            key.removeprefix("arrays."): opened(record)
            for key, record in reply.content.array_records.items()
        }
        exchanges.append(Exchange(task, down, up, reply.content["reports"]["json"]))
        return reply

    monkeypatch.setattr(inline, "app", listening)
    return exchanges
