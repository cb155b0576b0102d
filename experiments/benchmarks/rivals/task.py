"""What the rivals share: the data, the model and ordinary PyTorch loops. Nothing of fl-sim."""

import csv
import json
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

EVALUATION_BATCH = {"cpu": 64, "cuda": 256}


class Task:
    """A folder with the task.json that contenders.py wrote, and the metrics.jsonl written here."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.settings: dict[str, Any] = json.loads((self.folder / "task.json").read_text())
        self.clients: list[str] = self.settings["client_names"]
        self.device = torch.device(self.settings["device"])

    @cached_property
    def data(self) -> dict[tuple[str, str], tuple[Tensor, Tensor]]:
        """By client and split, normalized and on the device."""
        with np.load(self.settings["data"]) as file:
            images, labels = (
                torch.from_numpy(np.concatenate([file[f"train_{what}"], file[f"test_{what}"]]))
                for what in ("images", "labels")
            )
        rows = defaultdict(list)
        with open(self.settings["partition"], newline="") as file:
            for row in csv.DictReader(file):
                rows[row["client"], row["split"]].append(int(row["index"]))
        return {
            key: (
                images[chosen].to(self.device).permute(0, 3, 1, 2).contiguous() / 127.5 - 1,
                labels[chosen].to(self.device).flatten().long(),
            )
            for key, chosen in rows.items()
        }

    def new_model(self) -> nn.Module:
        """With the weights that fl-sim starts from."""
        settings, side = self.settings, self.settings["image_size"]
        torch.manual_seed(settings["weights_seed"])
        given = {"img_size": side, "num_classes": settings["class_count"]}
        if settings["model"] != "vit_mini":
            return timm.create_model(settings["model"], **given).to(self.device)
        shape = {"patch_size": max(4, side // 4), "embed_dim": 128, "depth": 4, "num_heads": 4}
        return timm.models.VisionTransformer(**shape, **given).to(self.device)

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        if images.shape[-1] != (side := self.settings["image_size"]):
            images = functional.interpolate(images, side, mode="bilinear")
        with torch.autocast(self.device.type, torch.bfloat16, self.settings["precision"] == "bf16"):
            return model(images).float()

    def train(self, model: nn.Module, client: str) -> int:
        """Returns the client's number of images."""
        images, labels = self.data[client, "train"]
        kind = torch.optim.SGD if self.settings["optimizer"] == "sgd" else torch.optim.Adam
        optimizer = kind([p for p in model.parameters() if p.requires_grad], self.settings["lr"])
        model.train()
        for _ in range(self.settings["local_epochs"]):
            order = torch.randperm(len(labels), device=self.device)
            for batch in order.split(self.settings["batch_size"]):
                optimizer.zero_grad()
                loss = functional.cross_entropy(self.logits(model, images[batch]), labels[batch])
                loss.backward()
                optimizer.step()
        return len(labels)

    @torch.no_grad()
    def evaluate(self, model: nn.Module, client: str) -> tuple[float, float]:
        """The accuracy in percent, and the loss."""
        images, labels = self.data[client, "test"]
        model.eval()
        batches = images.split(EVALUATION_BATCH[self.device.type])
        logits = torch.cat([self.logits(model, batch) for batch in batches])
        accuracy = 100 * (logits.argmax(1) == labels).float().mean().item()
        return accuracy, functional.cross_entropy(logits, labels).item()

    def record(self, trained: list[str], scores: list[tuple[float, float]]) -> None:
        accuracy, loss = np.mean(scores, axis=0)
        line = {"trained": trained, "accuracy_mean": accuracy, "test_loss": loss}
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")
