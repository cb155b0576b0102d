"""The ClientApp: the same on Ray, inline and on a real site."""

import os
from importlib import import_module
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fl_sim.basics.errors import InputError
from fl_sim.basics.imports import heavy_imports
from fl_sim.client.site_state import SITE_STATE_VARIABLE, SiteState
from fl_sim.client.stock_node import stock_state
from fl_sim.protocol.messages import introduction, is_greeting, joined_replies, read_tasks

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def handle(message: Message, context: Context) -> Message:
    try:
        folder = os.environ.get(SITE_STATE_VARIABLE)
        state = SiteState(Path(folder)) if folder else stock_state(context.node_config)
    except InputError as error:
        if not is_greeting(message):
            raise
        return Message(introduction("", str(error)), reply_to=message)
    return Message(answer(message, state), reply_to=message)


def answer(message: Message, state: SiteState | None) -> RecordDict:
    """As the site whose state that is, or else as a simulation's worker."""
    if is_greeting(message):
        if message.content["greeting"].get("warm"):
            load_libraries()
        return introduction(state.read_about()["name"] if state else "")
    tasks = read_tasks(message)
    load_libraries()
    from fl_sim.client.runtime import perform
    from fl_sim.client.site_storage import SiteStorage
    from fl_sim.client.storage import SimulatedStorage

    arrays = message.content.array_records.get("arrays")
    return joined_replies(
        *(
            perform(task, arrays, SiteStorage(task, state) if state else SimulatedStorage(task))
            for task in tasks
        )
    )


def load_libraries() -> None:
    """Late, since Flower also loads this app in the server's process, which needs no PyTorch."""
    with heavy_imports():
        for module in ("fl_sim.client.runtime", "fl_sim.client.site_storage"):
            import_module(module)
