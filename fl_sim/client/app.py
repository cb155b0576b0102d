"""The Flower ClientApp, which is the same on Ray, inline and on a real site."""

import logging
import os
from importlib import import_module
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fl_sim.protocol.messages import (
    Instruction,
    introduction,
    is_greeting,
    joined_replies,
    read_instructions,
)
from fl_sim.protocol.queries import QUERY_KINDS
from fl_sim.site.state import SITE_STATE_VARIABLE, SiteState
from fl_sim.site.stock_node import stock_state
from fl_sim.utils.errors import InputError
from fl_sim.utils.imports import heavy_imports

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def handle(message: Message, context: Context) -> Message:
    try:
        folder = os.environ.get(SITE_STATE_VARIABLE)
        if folder:
            state: SiteState | None = SiteState(Path(folder))
        else:  # a stock SuperNode is greeted at the start of each run
            state = stock_state(context.node_config, starts=is_greeting(message))
    except Exception as error:
        if not is_greeting(message):
            raise InputError(sendable(error)) from None
        return Message(introduction("", sendable(error)), reply_to=message)
    return Message(answer(message, state), reply_to=message)


def answer(message: Message, state: SiteState | None) -> RecordDict:
    """Answer a message as the site with this state or, given none, as a simulation's worker."""
    try:
        return _answer(message, state)
    except Exception as error:
        if state is None:
            raise
        raise InputError(sendable(error)) from None


def sendable(error: Exception) -> str:
    """Word a site's error for the server, and log it on the site if anything is kept back."""
    from fl_sim.site.outgoing_gate import error_text  # it loads PyTorch

    text = error_text(error)
    if text != str(error):
        logging.getLogger("fl_sim").error("a message failed", exc_info=error)
    return text


def _answer(message: Message, state: SiteState | None) -> RecordDict:
    if is_greeting(message):
        if message.content["greeting"].get("warm"):
            load_libraries()
        return introduction(state.read_info()["name"] if state else "")
    instructions = read_instructions(message)
    load_libraries()
    from fl_sim.client.runtime import run_instruction
    from fl_sim.client.storage import SimulatedStorage, Storage
    from fl_sim.site.limited_queries import LimitedQueryStorage
    from fl_sim.site.limited_storage import LimitedStorage
    from fl_sim.site.queries import QueryStorage
    from fl_sim.site.storage import SiteStorage

    def storage_for(instruction: Instruction) -> Storage:
        if state is None:
            return SimulatedStorage(instruction)
        is_limited = bool(state.read_policy().epsilon)
        if instruction.kind in QUERY_KINDS:
            return (LimitedQueryStorage if is_limited else QueryStorage)(instruction, state)
        return (LimitedStorage if is_limited else SiteStorage)(instruction, state)

    arrays = message.content.array_records.get("arrays")
    replies = [
        run_instruction(instruction, arrays, storage_for(instruction))
        for instruction in instructions
    ]
    return joined_replies(*replies)


def load_libraries() -> None:
    """Import PyTorch on demand, since Flower also loads this app in the server's process."""
    with heavy_imports():
        for module in ("fl_sim.client.runtime", "fl_sim.site.limited_storage"):
            import_module(module)
