"""What a site accepts, whatever the server asks. Most keys restrict nothing if left out."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fl_sim.privacy.renyi import TOTAL_DELTA
from fl_sim.protocol.privacy import Unit
from fl_sim.settings.fields import Settings
from fl_sim.settings.files import read_toml
from fl_sim.settings.spelling import dashed, describe_invalid, underscored
from fl_sim.settings.values import Count, FractionBelowOne, Names, Real, is_weights_file
from fl_sim.utils.errors import InputError, listing, suggestion


class RefusalError(InputError):
    """The policy refuses a run. The message goes to the server's operator."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the site's policy {reason}")


def _as_names(value: object) -> object:
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError('should be a list of names, as ["one", "another"]')
    return [name.strip() for name in items if name.strip()]


def _singular(value: object) -> object:
    return value.strip().lower().removesuffix("s") if isinstance(value, str) else value


Accepted = Annotated[tuple[str, ...], BeforeValidator(_as_names)]
_KEYS_NEEDING_EPSILON = (
    "test_fraction",
    "val_fraction",
    "classes",
    "unit",
    "shared_noise",
    "exact_scores",
)


class Policy(BaseModel):
    """The contents of a site's policy file. docs/sites.md describes its keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    methods: Accepted | None = None
    weights: Accepted | None = None
    approve: bool = False
    min_count: Count = 1
    epsilon: Annotated[Real, Field(ge=0.01)] | None = None
    secure_aggregation: bool = False
    test_fraction: Annotated[FractionBelowOne, Field(gt=0)] | None = None
    val_fraction: FractionBelowOne | None = None
    classes: Names | None = None
    unit: Annotated[Unit, BeforeValidator(_singular)] = "image"
    """The smallest unit that the limit may protect."""
    shared_noise: bool = True
    exact_scores: bool = False
    evaluate: bool = False
    statistics: bool = False
    share_model: bool = False
    """These three are off unless given, since an older policy has agreed to none of them."""

    def allows(self, key: str) -> bool:
        """Say whether one of those is on. With no policy, all are but `share_model`."""
        return bool(getattr(self, key)) or (not self.model_fields_set and key != "share_model")

    def require_allowed(self, key: str, what: str) -> None:
        if not self.allows(key):
            raise RefusalError(f"does not allow {what}. For that, it needs `{dashed(key)} = true`.")

    def require_method(self, method: str) -> None:
        if self.methods is not None and method not in self.methods:
            raise RefusalError(f"does not accept the method {method}. {_choices(self.methods)}")

    def require_weights(self, *spellings: str) -> None:
        """Refuse one set of weights unless the policy accepts it under one of these names."""
        if self.weights is None:
            return
        if not any(_short_name(spelling) in self.weights for spelling in spellings):
            name = _short_name(spellings[-1])
            raise RefusalError(f"does not accept the weights {name}. {_choices(self.weights)}")

    def require_privacy(self, settings: Settings, fine_tunes: bool) -> None:
        """Refuse a run that lacks the secure aggregation or the noise that the policy needs."""
        if self.secure_aggregation and settings.scope != "alone" and not settings.uses_secagg:
            raise RefusalError("insists on `secure-aggregation`.")
        self.require_noise(settings, "run")
        if self.epsilon and fine_tunes:
            raise self.over_limit(
                f", and {settings.method} sends the scores of a model that is fine-tuned without "
                "noise."
            )

    def require_noise(self, settings: Settings, what: str) -> None:
        if self.epsilon and not settings.epsilon:
            raise self.over_limit(f", and this {what} has no `epsilon`.")
        if self.epsilon and settings.delta > TOTAL_DELTA:
            raise self.over_limit(f", each with a `delta` of at most {TOTAL_DELTA:g}.")

    def over_limit(self, reason: str) -> RefusalError:
        """Return a refusal that states the limit, followed by `reason`."""
        return RefusalError(f"allows an epsilon of {self.epsilon:g} over all runs{reason}")

    def allows_counts(self, counts: Iterable[int]) -> bool:
        return not any(0 < count < self.min_count for count in counts)

    def as_written(self) -> dict[str, Any]:
        """Return the keys that were given, as a TOML file would have them."""
        given = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        return {dashed(key): value for key, value in given.items()}


def _choices(names: tuple[str, ...]) -> str:
    return f"It accepts {listing(names, most=20) or 'none'}."


def _short_name(weights: str) -> str:
    """Strip a weights file's folder, since a site looks for it by name in its own folder."""
    return Path(weights.replace("\\", "/")).name if is_weights_file(weights) else weights


def read_policy(source: Path | Mapping[str, Any] | None) -> Policy:
    if not isinstance(source, Path):
        return _parse(source or {})
    table = read_toml(source)
    if not table:
        raise InputError(f"{source} is empty, so it would restrict nothing. Leave out the policy.")
    try:
        return _parse(table)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _parse(table: Mapping[str, Any]) -> Policy:
    given: dict[str, Any] = {}
    for spelling, value in table.items():
        key = underscored(spelling)
        if key not in Policy.model_fields:
            hint = suggestion(dashed(key), map(dashed, Policy.model_fields))
            if isinstance(value, Mapping):
                hint = f"Remove the line [{spelling}]."
            raise InputError(f"a policy has no key '{spelling}'. {hint}")
        if key in given:
            raise InputError(f"the policy gives '{dashed(key)}' twice.")
        given[key] = value
    try:
        policy = Policy(**given)
    except ValidationError as error:
        raise InputError(f"in the policy, {describe_invalid(error)}") from error
    for key in _KEYS_NEEDING_EPSILON:
        if key in given and policy.epsilon is None:
            raise InputError(f"the policy's `{dashed(key)}` does nothing without its `epsilon`.")
    if policy.share_model and policy.epsilon:
        raise InputError("the policy's `share-model` would send a model that no `epsilon` covers.")
    if policy.classes == ():
        raise InputError("the policy's `classes` names none. List them, or leave the key out.")
    if policy.weights is None:
        return policy
    return policy.model_copy(update={"weights": tuple(map(_short_name, policy.weights))})
