"""The ClientApp: the same on Ray, inline and on a real site."""

import os
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fl_sim.basics.imports import heavy_imports
from fl_sim.client.site_state import SITE_STATE_VARIABLE, SiteState
from fl_sim.protocol.messages import read_task

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def handle(message: Message, context: Context) -> Message:
    # Imported late: Flower also loads this app in the server's process, which needs no PyTorch.
    with heavy_imports():
        from fl_sim.client.runtime import perform
        from fl_sim.client.site_storage import SiteStorage
        from fl_sim.client.storage import SimulatedStorage

    task = read_task(message)
    arrays = message.content.array_records.get("arrays")
    state = os.environ.get(SITE_STATE_VARIABLE)
    storage = SiteStorage(task, SiteState(Path(state))) if state else SimulatedStorage(task)
    return Message(perform(task, arrays, storage), reply_to=message)
