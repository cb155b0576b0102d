"""Run every method on a second device, which computes on the CPU but refuses what CUDA would.

It raises if an operation mixes devices, or uses a CPU generator. It cannot check CUDA graphs,
deterministic kernels, bf16 or memory. Usage: python second_device.py SHAPES.npz DOMAINS
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("second")
SECOND = torch.device("second", 0)
# CUDA copies between devices, and takes indices from the CPU.
MAY_MIX_DEVICES = ("copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_")
operations = Counter()


class OnSecond(torch.Tensor):
    """A tensor that says that it is on the second device, and keeps its values in `on_cpu`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_cpu):
        layout = {"strides": on_cpu.stride(), "storage_offset": on_cpu.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, on_cpu.shape, dtype=on_cpu.dtype, device=SECOND, **layout
        )
        tensor.on_cpu = on_cpu
        return tensor

    def __repr__(self):
        return f"OnSecond({self.on_cpu})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


class Creation(TorchDispatchMode):
    """It catches the operations that make a tensor on the device from none that is there."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


def dispatch(operation, args, kwargs):
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    there = [tensor for tensor in tensors if isinstance(tensor, OnSecond)]
    target = kwargs.get("device")
    if not there and (target is None or target.type != SECOND.type):
        return operation(*args, **kwargs)

    name = operation.overloadpacket.__name__
    operations[name] += 1
    arrays_on_cpu = [one for one in tensors if one.ndim and not isinstance(one, OnSecond)]
    if there and arrays_on_cpu and name not in MAY_MIX_DEVICES:
        raise RuntimeError(f"{name} expected all tensors to be on the same device")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name} was given a CPU generator for a tensor on the device")

    args, kwargs = pytree.tree_map_only(OnSecond, lambda one: one.on_cpu, (args, kwargs))
    if target is not None:
        kwargs["device"] = torch.device("cpu")
    result = operation(*args, **kwargs)
    if target is not None and target.type == "cpu":
        return result
    inputs = {id(getattr(tensor, "on_cpu", tensor)): tensor for tensor in tensors}
    in_place = inputs if operation._schema.is_mutable else {}
    return pytree.tree_map_only(
        torch.Tensor,
        lambda one: in_place[id(one)] if id(one) in in_place else OnSecond(one),
        result,
    )


def check_that_mistakes_are_caught():
    there = torch.ones(2, device=SECOND)
    for mistake in (lambda: there + torch.ones(2), there.numpy):
        try:
            mistake()
        except (RuntimeError, TypeError):
            continue
        raise AssertionError("the second device lets a mistake through")


def cases(shapes, domains):
    from masks import write_sites
    from samples import A2XP_ARGS, PREFIX_ARGS, TINY, TINY_RESNET

    from fl_sim.methods.registry import METHODS

    base = TINY | {"data": shapes, "clients": 2, "partition": "iid", "rounds": 1, "subset": 0.4}
    arguments = {"a2xp": A2XP_ARGS, "meta-prompt": "head_rounds=1,expert_steps=2"}
    for method in METHODS:
        yield method, base | {"method": method, "method_args": arguments.get(method, "")}
    a2xp = TINY | {"data": domains, "target": "toon", "method": "a2xp", "rounds": 1}
    yield "prefix-experts", a2xp | {"method_args": PREFIX_ARGS}
    yield "frame-experts", a2xp | {"method_args": "form=frame,expert_steps=2", "server_data": 0.25}
    yield "dp-sgd", base | {"method": "lora", "epsilon": 3, "head_init": "closed-form"}
    yield "dp-prefixes", base | {"method": "fedperfix", "epsilon": 3}
    yield "cached-tokens", base | {"method": "lora", "method_args": "depth=1"}
    options = {"class_weights": "balanced", "augment": "crop-flip", "schedule": "cosine"}
    masks = TINY | {
        "data": write_sites("masks", "ab", 24) / "all.csv",
        "rounds": 1,
        "image_size": 8,
    }
    segmenting = masks | {"task": "segmentation", "method": "fedavg"}
    yield "segmentation", segmenting | {"augment": "crop,flip-rotate"}
    yield "segmentation-of-bags", segmenting | {"columns": "bag=group", "backbone_lr": 0}
    bags = {"method": "fedavg", "columns": "label=sex,bag=group", "pooling": "attention"}
    yield "attention", masks | bags
    yield "resnet", base | TINY_RESNET | options | {"method": "fedbn"}


def main(shapes, domains):
    from samples import command

    import fl_sim
    from fl_sim.client import runtime
    from fl_sim.export import building, predicting
    from fl_sim.server import local_training

    for module in (runtime, local_training, building, predicting):
        module.choose_device = lambda _: SECOND
    for name, settings in cases(shapes, domains):
        with Creation():
            check_that_mistakes_are_caught()
            operations.clear()
            summary = fl_sim.run(**settings, out=name, report=False)
            assert not summary["left_out"], summary["left_out"]
            assert operations["addmm"] or operations["mm"], f"{name} never used the device"
            client = ["--client", min(summary["clients"])] if "target" not in settings else []
            export = ["export", name, *client, "--out", f"{name}-model"]
            predict = ["predict", f"{name}-model", Path(domains, "art", "dot")]
            predict += ["--out", f"{name}-masks"] if "task" in settings else []
            for words in (export, predict):
                status, _, errors = command(*words)
                assert status == 0, f"{name}: {errors}"
        print(name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
