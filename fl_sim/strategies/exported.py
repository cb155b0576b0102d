"""The strategies that users put in their own ServerApp."""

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
    """One model, averaged."""

    _method = "fedavg"


class FedPerfix(_Exported):
    """A shared ViT, with private prefix adapters and a private head."""

    _method = "fedperfix"


class APFL(_Exported):
    """A private model that is mixed with the shared one."""

    _method = "apfl"


class FedBN(_Exported):
    """Private normalization layers."""

    _method = "fedbn"


class FedRep(_Exported):
    """A shared body and a private head."""

    _method = "fedrep"


class FedBABU(_Exported):
    """A shared body, trained against a fixed head."""

    _method = "fedbabu"


class A2XP(_Exported):
    """An expert prompt for each source domain, mixed by attention."""

    _method = "a2xp"
