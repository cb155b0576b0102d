"""FedPerfix in your own ServerApp, inside Flower's server-side clipping and noise.

flwr run . --stream -c 'out="/absolute/path"'
"""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping

from fl_sim.strategies import FedPerfix

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = dict(context.run_config)
    clipping_norm, noise = float(settings.pop("clipping-norm")), float(settings.pop("noise"))
    # Flower sizes its noise for a mean in which every sampled client takes an equal part.
    strategy = FedPerfix(**settings, equal_weights=True, quorum=1.0)
    private = DifferentialPrivacyServerSideFixedClipping(
        strategy, noise, clipping_norm, num_sampled_clients=strategy.clients_per_round
    )
    private.start(grid, strategy.initial_arrays, num_rounds=strategy.num_rounds)
