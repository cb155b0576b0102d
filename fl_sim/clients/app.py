"""The ClientApp: the same on Ray, inline and on a real site."""

import os
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fl_sim.basics.imports import heavy_imports
from fl_sim.basics.kits import SITE_STATE_VARIABLE, SiteState
from fl_sim.messages import read_task

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def handle(message: Message, context: Context) -> Message:
    # Imported late: Flower also loads this app in the server's process, which needs no PyTorch.
    with heavy_imports():
        from fl_sim.clients.homes import SimulatedHome
        from fl_sim.clients.runtime import perform
        from fl_sim.clients.site_home import SiteHome

    task = read_task(message)
    arrays = message.content.array_records.get("arrays")
    state = os.environ.get(SITE_STATE_VARIABLE)
    home = SiteHome(task, SiteState(Path(state))) if state else SimulatedHome(task)
    return Message(perform(task, arrays, home), reply_to=message)
