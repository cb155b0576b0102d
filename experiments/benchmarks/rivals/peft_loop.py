"""Adapters on a frozen DINOv2, as one loop on all cores: python peft_loop.py FOLDER

LoRA is PEFT's. It has no adapter like FedPerfix's, so that one is added by hooks.
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from task import Task
from torch import Tensor, nn
from transformers import Dinov2Model


class Classifier(nn.Module):
    def __init__(self, body: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images).pooler_output)


def projections(body: nn.Module, *names: str) -> dict[str, nn.Module]:
    """Transformers has spelt them in two ways."""
    spellings = {*names, *(f"{name[0]}_proj" for name in names)}
    return {path: one for path, one in body.named_modules() if path.split(".")[-1] in spellings}


def add_prefix(key: nn.Linear, value: nn.Linear, hidden: int, scale: float) -> None:
    width, made = key.in_features, []
    key.adapter = nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, 2 * width))
    for parameter in key.adapter[-1].parameters():
        nn.init.zeros_(parameter)  # random prefixes would spoil the pretrained features

    def to_keys(_: nn.Module, inputs: tuple[Tensor], keys: Tensor) -> Tensor:
        for_keys, for_values = key.adapter(inputs[0]).chunk(2, dim=-1)
        made.append(for_values)
        return keys.add(for_keys, alpha=scale)

    key.register_forward_hook(to_keys)
    value.register_forward_hook(lambda _, __, values: values.add(made.pop(), alpha=scale))


def new_model(task: Task) -> tuple[nn.Module, tuple[str, ...]]:
    """With the starts of its private tensors' names."""
    settings, arguments = task.settings, task.settings["method_args"]
    torch.manual_seed(settings["weights_seed"])
    body = Dinov2Model.from_pretrained(settings["weights"], use_kernels=False).requires_grad_(False)
    width, private = body.config.hidden_size, ()
    if settings["method"] == "lora":
        targets = list(projections(body, "query", "value"))
        targets = targets[-2 * (arguments["depth"] or body.config.num_hidden_layers) :]
        config = LoraConfig(
            r=arguments["rank"], lora_alpha=arguments["alpha"], target_modules=targets
        )
        body = get_peft_model(body, config)
    else:
        for pair in zip(
            *(projections(body, one).values() for one in ("key", "value")), strict=True
        ):
            add_prefix(*pair, arguments["hidden"], arguments["scale"])
        body.layernorm.requires_grad_(True)
        private = ("head.", "body.layernorm.")
    return Classifier(body, width, settings["class_count"]).to(task.device), private


def main(task: Task) -> None:
    model, private = new_model(task)

    def trained(is_private: bool) -> dict[str, Tensor]:
        named = [(name, one) for name, one in model.named_parameters() if one.requires_grad]
        return {n: one.detach().clone() for n, one in named if n.startswith(private) == is_private}

    shared, own = trained(False), dict.fromkeys(task.clients, trained(True))
    for chosen in task.settings["schedule"]:
        total, images = {name: torch.zeros_like(one) for name, one in shared.items()}, 0
        for client in chosen:
            model.load_state_dict(shared | own[client], strict=False)
            images += (count := task.train(model, client))
            own[client] = trained(True)
            for name, tensor in trained(False).items():
                total[name].add_(tensor, alpha=count)
        shared, scores = {name: tensor / images for name, tensor in total.items()}, []
        for client in task.clients:
            model.load_state_dict(shared | own[client], strict=False)
            scores.append(task.evaluate(model, client))
        task.record(chosen, scores)


if __name__ == "__main__":
    main(Task(sys.argv[1]))
