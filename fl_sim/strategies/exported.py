"""The strategies for single methods. Each takes the arguments of `Federated` but `method`."""

from typing import Any, ClassVar

from fl_sim.strategies.adapter import Federated
from fl_sim.utils.errors import InputError


class _Exported(Federated):
    _method: ClassVar[str]

    def __init__(self, **settings: Any) -> None:
        if "method" in settings:
            raise InputError(
                f"{type(self).__name__} takes no `method`: it is {self._method}. "
                "fl_sim.strategies.Federated takes any."
            )
        super().__init__(**settings, method=self._method)


class FedAvg(_Exported):
    """FedAvg: all clients train one shared model. It takes `Federated`'s arguments."""

    _method = "fedavg"


class FedPerfix(_Exported):
    """FedPerfix: a shared ViT with private prefixes and head. It takes `Federated`'s arguments."""

    _method = "fedperfix"


class APFL(_Exported):
    """APFL: a private model mixed with the shared one. It takes `Federated`'s arguments."""

    _method = "apfl"


class FedBN(_Exported):
    """FedBN: the normalization layers are private. It takes `Federated`'s arguments."""

    _method = "fedbn"


class FedRep(_Exported):
    """FedRep: a shared body and a private head. It takes `Federated`'s arguments."""

    _method = "fedrep"


class FedBABU(_Exported):
    """FedBABU: a shared body, trained against a fixed head. It takes `Federated`'s arguments."""

    _method = "fedbabu"


class A2XP(_Exported):
    """A2XP: an expert prompt for each domain, mixed by attention. Arguments are `Federated`'s."""

    _method = "a2xp"
