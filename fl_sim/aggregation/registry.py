"""The aggregators that the setting `aggregator` can name."""

from fl_sim.aggregation.aggregator import Aggregator, Mean
from fl_sim.aggregation.fedadam import FedAdam
from fl_sim.aggregation.fedavgm import FedAvgM
from fl_sim.aggregation.fedyogi import FedYogi
from fl_sim.aggregation.median import Median
from fl_sim.aggregation.trimmed_mean import TrimmedMean
from fl_sim.settings.registries import Registry

AGGREGATORS: dict[str, type[Aggregator]] = {
    "mean": Mean,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "median": Median,
    "trimmed-mean": TrimmedMean,
}
aggregators = Registry("aggregator", Aggregator, AGGREGATORS)
