"""FedPerfix in your own ServerApp, inside Flower's server-side clipping and noise.

flwr run . --stream -c 'out="/absolute/path"'
"""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping
from safetensors.numpy import save_file

from fl_sim.strategies import FedPerfix

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = dict(context.run_config)
    clipping_norm, noise = float(settings.pop("clipping-norm")), float(settings.pop("noise"))
    strategy = FedPerfix(**settings)
    private = DifferentialPrivacyServerSideFixedClipping(
        strategy, noise, clipping_norm, num_sampled_clients=int(settings["clients"])
    )
    result = private.start(grid, strategy.initial_arrays, num_rounds=strategy.num_rounds)
    weights = {name: array.numpy() for name, array in result.arrays.items()}
    save_file(weights, Path(str(settings["out"])) / "shared.safetensors")
