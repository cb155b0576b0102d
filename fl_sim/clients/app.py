"""The ClientApp: the same on Ray, inline and on a real site."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fl_sim.messages import read_task

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def handle(message: Message, context: Context) -> Message:
    # Imported late: Flower also loads this app in the server's process, which needs no PyTorch.
    from fl_sim.clients.homes import SimulatedHome
    from fl_sim.clients.runtime import perform

    task = read_task(message)
    arrays = message.content.array_records.get("arrays")
    return Message(perform(task, arrays, SimulatedHome(task)), reply_to=message)
