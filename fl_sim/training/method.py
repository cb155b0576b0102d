"""The base class of the methods."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import nn

from fl_sim.aggregation.aggregator import Aggregator, Mean
from fl_sim.models.layers import drop_personal_copy
from fl_sim.settings.fields import Settings
from fl_sim.training.evaluator import Evaluator
from fl_sim.training.phases import Outline, Phase
from fl_sim.training.trainer import Trainer

SPEEDUPS = ("features", "layers", "replay")


@dataclass(frozen=True)
class Method:
    """The base of every method. With nothing overridden, it is FedAvg.

    A subclass is a frozen dataclass, and its fields are its `method-args`. It keeps no state:
    whatever must survive a round is a parameter or a buffer of the model. It never loads, saves
    or sends a tensor, so it cannot leak one.

    Attributes:
        allowed_speedups: Any of "features", "layers" and "replay" (CUDA graphs). Each bypasses a
            module's `forward`, so a method must ask for it.
        multi_label: Whether the method's own training takes a 0/1 label for each class.
        segmentation: Whether the method takes a mask as each image's target.
        default_settings: Values for the settings that a user does not give, such as `{"lr": 0.05}`.
    """

    allowed_speedups: ClassVar[Collection[str]] = ()
    multi_label: ClassVar[bool] = False
    segmentation: ClassVar[bool] = False
    default_settings: ClassVar[Mapping[str, Any]] = {}

    supports_dp: ClassVar[bool] = False
    """Internal: whether a built-in method trains only by `fit`, which DP-SGD covers.

    A user's method is refused under `epsilon` whatever it says, since nothing can check it.
    """
    supports_secure_aggregation: ClassVar[bool] = True
    """Internal: false for a built-in method whose server must see single uploads."""
    supports_attention: ClassVar[bool] = False
    """Internal: whether a built-in method can train a head that pools bags by attention."""
    shares_only_backbone: ClassVar[bool] = False
    """Internal: whether a built-in method would have nothing to share on a frozen backbone."""
    sends_class_statistics: ClassVar[bool] = False
    """Internal: whether a built-in method uploads class counts, which `min-count` covers."""

    # The model and the roles of its tensors

    def build(self, model: nn.Module) -> nn.Module:
        """Add to the network or wrap it.

        Args:
            model: The network that the setting `model` names, with any pretrained weights loaded.

        Returns:
            The model that clients train. A wrapper needs `get_classifier()` for the layer kind
            `head`, and for `head-init`.

        Raises:
            InputError: If the method cannot work with this network.
        """
        return model

    def build_for_run(self, network: nn.Module, run: Outline, pretrained: bool) -> nn.Module:
        """Do the job of `build`, for a model that depends on the run.

        Args:
            network: The network that the setting `model` names.
            run: The run's clients, classes, image size and settings.
            pretrained: False if saved values will replace all the weights, so none need be loaded.

        Returns:
            The model that clients train.
        """
        return self.build(network)

    def initialize_shared(self, model: nn.Module) -> None:
        """Set the first values of shared tensors, in place.

        Only the server calls this, or each client under `scope` alone, which has no server.

        Args:
            model: The model that `build` returned.
        """

    def pretrained_weights(self, run: Outline) -> list[tuple[str, str]]:
        """List the pretrained networks that the model loads.

        A site's policy checks them, and a resumed run checks that they have not changed.

        Args:
            run: The run's clients, classes, image size and settings.

        Returns:
            A `(weights, model)` pair for each, spelt as the settings of those names are.
        """
        return [(run.settings.weights, run.settings.model)] if run.settings.weights else []

    def private(self, model: nn.Module) -> set[str]:
        """Name the tensors that stay on the client.

        Args:
            model: The model that `build` returned.

        Returns:
            Keys of `model.state_dict()`. A tensor that is neither private nor frozen is shared.
        """
        return set()

    def frozen(self, model: nn.Module) -> set[str]:
        """Name the tensors that keep their initial values, and are never sent.

        Args:
            model: The model that `build` returned.

        Returns:
            Keys of `model.state_dict()`, none of them private. Integer buffers that are not private
            are frozen without being named.
        """
        return set()

    def statistic_names(self, model: nn.Module) -> set[str]:
        """Name the buffers that are not weights, such as control variates.

        The run's aggregator leaves them alone. A shared one must be float32, and a private one must
        not affect `forward`.

        Args:
            model: The model that `build` returned.

        Returns:
            Keys of `model.state_dict()`.
        """
        return set()

    def statistics_rule(self) -> Aggregator:
        """Choose how the server combines the shared buffers of `statistic_names`.

        Returns:
            An aggregator. By default, it takes their weighted mean.
        """
        return Mean()

    def weights_rule(self) -> Aggregator | None:
        """Choose how the server combines the shared weights, if that is part of the method.

        Returns:
            An aggregator, which the setting `aggregator` then cannot replace. By default, None.
        """
        return None

    # Training

    def plan_phases(self, model: nn.Module, run: Outline) -> list[Phase]:
        """Divide the run into phases, each of which trains the same tensors in all its rounds.

        Args:
            model: The model that `build` returned.
            run: The run's clients, classes, image size and settings.

        Returns:
            The phases in order, with distinct names. By default, one phase has all the rounds.
        """
        return [Phase("train", run.rounds)]

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        """Train one client's model in place for one round.

        Args:
            model: The model, with the shared tensors and this client's private ones loaded.
            trainer: The client's training images, and the means to train on them.
        """
        trainer.fit(model)

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        """Change a client's model, in place, into the one that is evaluated.

        Args:
            model: The client's model. Changes to it are discarded after the evaluation.
            trainer: The client's training images, for fine-tuning.
        """

    def evaluate(self, model: nn.Module, evaluator: Evaluator) -> None:
        """Log values of your own on a client's test images, at each evaluation.

        Args:
            model: The client's model in evaluation mode, before `personalize`. Changes to it are
                discarded, so nothing here can affect the run's own scores.
            evaluator: The client's test images, and the means to score and to log.
        """

    def epochs_per_round(self, settings: Settings) -> int:
        """Count the passes over a client's images in one round, for privacy accounting.

        Args:
            settings: The run's settings.

        Returns:
            The total over all the calls of `fit` that `train` makes.
        """
        return settings.local_epochs

    # Checks

    def check_settings(self, settings: Settings) -> None:
        """Check the run's settings before anything is trained.

        Args:
            settings: The run's settings, as attributes such as `settings.optimizer`.

        Raises:
            InputError: If the method cannot work with them.
        """

    def argument_warnings(self, given: Collection[str]) -> list[str]:
        """Warn about the `method-args`, such as one that has no effect.

        Args:
            given: The names of the arguments that the user gave.

        Returns:
            The warnings to show. By default there are none.
        """
        return []

    def model_warning(self, model: nn.Module) -> str:
        """Say why a client's trained model is not what the method promises.

        Args:
            model: The client's model, before `personalize`.

        Returns:
            A warning that is reported with the result, or "" if there is none.
        """
        return ""

    # Export

    def merged_tensors(self, model: nn.Module) -> dict[str, np.ndarray]:
        """Give the values that tensors must take once `prepare_export` has removed others.

        Args:
            model: The trained model, before `prepare_export`.

        Returns:
            The new values by `state_dict` key, such as weights with LoRA's factors merged in.
        """
        return {}

    def prepare_export(self, model: nn.Module) -> None:
        """Remove, in place, what an exported model does not need.

        Args:
            model: The model that is being exported.
        """
        drop_personal_copy(model)
