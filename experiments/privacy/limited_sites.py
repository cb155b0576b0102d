"""The closed-form head on four real sites whose policies have `epsilon`, on a quarter of PACS.

    python experiments/privacy/limited_sites.py pacs-112.zip WORK_FOLDER

Each trial draws a quarter of each domain's files, starts a server and four sites with new keys,
and trains at epsilon 3 with secure aggregation. The other three quarters stand for each site's
population, and so give the model's true accuracy.
"""

import argparse
import json
import os
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

import fl_sim
from fl_sim.engines.processes import QUIET, free_port
from fl_sim.metrics import noised
from fl_sim.metrics.accuracy import ACCURACY
from fl_sim.metrics.noised_tables import ClassLayout
from fl_sim.metrics.state import Predictions
from fl_sim.privacy.secure_random import Stream, simulated_secret
from fl_sim.tasks.single_label import SingleLabel

RESAMPLES = 400
TABLES = ("answers", "confusion", "ranks")


def command(*words: object) -> list[str]:
    return [sys.executable, "-m", "fl_sim", *map(str, words)]


def output(*words: object) -> str:
    return subprocess.run(command(*words), check=True, capture_output=True, text=True).stdout


def train(files: dict[str, list[Path]], folder: Path) -> None:
    """Play the operator and the sites, with the commands that the manual gives."""
    kits, policy = folder / "kits", folder / "policy.toml"
    address = ("--host", "127.0.0.1", "--port", free_port())
    output("provision", *address, "--sites", ",".join(files), "--out", kits)
    policy.write_text("epsilon = 8\nsecure-aggregation = true\n")
    fingerprints = [output("pin", kits / site).split()[3] for site in files]
    with ExitStack() as stack:

        def start(name: str, *words: object) -> subprocess.Popen[bytes]:
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(command(*words), stderr=log))
            stack.callback(process.terminate)
            return process

        start("server", "serve", kits / "server")
        sites = []
        for site, own in files.items():
            rows = [f"{path},{path.parent.name}" for path in own]
            (folder / f"{site}.csv").write_text("\n".join(["path,label", *rows]))
            output("pin", kits / site, *fingerprints)
            flags = ("--data", folder / f"{site}.csv", "--policy", policy, "--once")
            sites.append(start(site, "site", kits / site, *flags))
        fl_sim.run(
            preset="closed-form",
            image_size=112,
            epsilon=3,
            secure_aggregation=True,
            federation=kits / "server",
            out=folder / "run",
        )
        for process in sites:
            process.wait()


@torch.no_grad()
def features_of(paths: list[Path], model: torch.nn.Module, file: Path) -> np.ndarray:
    """The network is frozen, so its features serve every trial."""
    if not file.exists():
        network, parts = model.network, []
        for start in range(0, len(paths), 64):
            images = torch.stack([model.preprocess(path) for path in paths[start : start + 64]])
            parts.append(network.forward_head(network.forward_features(images), pre_logits=True))
        np.save(file, torch.cat(parts).numpy())
    return np.load(file)


def trial(seed: int, domains: dict[str, list[Path]], work: Path) -> dict[str, float]:
    folder, rng = work / f"trial-{seed}", np.random.default_rng(seed)
    held = {site: rng.permutation(len(own)) < len(own) / 4 for site, own in domains.items()}
    if not (folder / "run/report.html").exists():
        train({site: list(np.array(domains[site])[mask]) for site, mask in held.items()}, folder)
        output("export", folder / "run", "--out", folder / "model")
    model = fl_sim.load(folder / "model")
    head = model.network.get_classifier()
    weight, bias = head.weight.detach().numpy(), head.bias.detach().numpy()

    populations, tested, right = {}, {}, 0.0
    for site, paths in domains.items():
        page = Path(output("report", folder / "kits" / site).split()[-1])
        own = json.loads(page.with_name("evaluation.json").read_text())["overall"]
        tested[site] = own["images"]
        right += own["images"] * own["accuracy"][0]
        logits = features_of(paths, model, work / f"{site}.npy") @ weight.T + bias
        labels = np.array([model.classes.index(path.parent.name) for path in paths])
        populations[site] = logits[~held[site]], labels[~held[site]]
    accuracies = [np.mean(logits.argmax(1) == labels) for logits, labels in populations.values()]
    true = 100 * np.average(accuracies, weights=list(tested.values()))

    # Other test sets of the same sizes, with other noise, through the sites' and the server's code.
    summary = json.loads((folder / "run/summary.json").read_text())
    layout, covered = ClassLayout(SingleLabel(), len(model.classes)), 0
    for number in range(RESAMPLES):
        sums = []
        for site, (logits, labels) in populations.items():
            drawn = rng.integers(len(labels), size=tested[site])
            units = np.arange(len(drawn))
            predictions = Predictions(layout.task, logits[drawn], labels[drawn], units, units)
            tables = layout.tally(predictions)
            noise = summary["privacy"]["clients"][site]["scores"]["test"][0]["noise"]
            sent = layout.noised(
                tables, TABLES, noise, Stream(simulated_secret(seed, site, number))
            )
            sums.append(noised.NoisedState.received(sent, layout))
        _, low, high = ACCURACY.estimate(noised.total(sums))
        covered += low <= true <= high

    reported = json.loads((folder / "run/evaluation.json").read_text())["overall"]["accuracy"]
    return {
        "sites' own": right / sum(tested.values()),
        "true": true,
        **dict(zip(("server's", "low", "high"), reported, strict=True)),
        "covered": 100 * covered / RESAMPLES,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a zip file of <domain>/<class>/ folders")
    parser.add_argument("work", type=Path)
    parser.add_argument("--trials", type=int, default=5)
    given = parser.parse_args()
    work = given.work.absolute()
    os.environ.update(QUIET, XDG_STATE_HOME=str(work / "state"))
    if not (work / "images").exists():
        zipfile.ZipFile(given.data).extractall(work / "images")
    domains: dict[str, list[Path]] = {}
    for path in sorted((work / "images").rglob("*.jpg")):
        domains.setdefault(path.parents[1].name, []).append(path)
    results = []
    for seed in range(given.trials):
        results.append(trial(seed, domains, work))
        print(
            f"trial {seed}:",
            *(f"{k} {v:.1f}" for k, v in results[-1].items()),
            sep="  ",
            flush=True,
        )
    means = {key: np.mean([one[key] for one in results]) for key in results[0]}
    print("mean:", *(f"{key} {value:.1f}" for key, value in means.items()), sep="  ")


if __name__ == "__main__":
    main()
