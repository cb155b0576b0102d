"""Score each site's own model at every site, and plot each site alone against the federation."""

import argparse
import json
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import fl_sim
from fl_sim.cli import main as command

Scores = dict[str, list[float]]
"""A Dice with its interval, by the site that it was tested at."""


def by_site(evaluation: dict) -> Scores:
    return {site: scores["dice"] for site, scores in evaluation["clients"].items()}


def own_model_scores(run: Path, site: str, data: Path) -> Scores:
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        assert command(["export", str(run), "--client", site, "--out", str(model)]) == 0
        # It leaves out the images that trained or validated any of the run's models.
        return by_site(fl_sim.evaluate(model, run=[run], data=data, out=Path(scratch, "scores")))


def draw(own: dict[str, Scores], federated: Scores, file: Path) -> None:
    sites = list(federated)
    figure, axes = plt.subplots(1, len(sites), figsize=(9, 2.2), sharex=True, sharey=True)
    rows = {f"{site} alone": scores for site, scores in own.items()} | {"federated": federated}
    for axis, site in zip(axes, sites, strict=True):
        for place, (name, scores) in enumerate(rows.items()):
            value, low, high = scores[site]
            colour = "tab:blue" if name == "federated" else "tab:grey"
            axis.errorbar(
                value, -place, xerr=[[value - low], [high - value]], fmt="o", color=colour
            )
        axis.set(title=f"tested at {site}", xlabel="Dice, %")
        axis.set_yticks(-np.arange(len(rows)), list(rows))
        axis.margins(y=0.2)
    figure.tight_layout()
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the runs' manifest")
    parser.add_argument("alone", type=Path, help="a run with scope = alone")
    parser.add_argument("federated", type=Path, help="a federated run")
    parser.add_argument("--plot", type=Path, default=Path("across-sites.png"))
    arguments = parser.parse_args()
    federated = by_site(json.loads((arguments.federated / "evaluation.json").read_text()))
    own = {site: own_model_scores(arguments.alone, site, arguments.data) for site in federated}
    for name, scores in (own | {"federated": federated}).items():
        print(name, *(f"{site} {scores[site][0]:.1f}" for site in federated), sep=" | ")
    draw(own, federated, arguments.plot)


if __name__ == "__main__":
    main()
