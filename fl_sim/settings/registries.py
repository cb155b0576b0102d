"""From a setting that names a class, and its `-args`, to an object of that class."""

import dataclasses
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fl_sim.settings.fields import Settings
from fl_sim.settings.spelling import dashed, describe_invalid
from fl_sim.utils.code_hashes import code_digest, loaded_code_digest
from fl_sim.utils.errors import InputError, describe_exception, suggestion

Base = TypeVar("Base")


@dataclasses.dataclass(frozen=True)
class Catalogue(Generic[Base]):
    key: str
    base: type[Base]
    """A frozen dataclass, whose subclasses' fields are their arguments."""
    built_in: Mapping[str, type[Base]]
    forms: Mapping[tuple[str, str], type[Base]] = dataclasses.field(default_factory=dict)
    """By name and the argument `form`: classes that have other arguments and defaults."""

    def find(self, settings: Settings, root: str = "") -> type[Base]:
        """A user's module is looked for on Python's path, and then in `root`."""
        if (name := getattr(settings, self.key)) in self.built_in:
            form = getattr(settings, f"{self.key}_args").get("form")
            return self.forms.get((name, str(form)), self.built_in[name])
        module, colon, attribute = name.partition(":")
        if not colon:
            raise InputError(f"unknown {self.key} '{name}'. {suggestion(name, self.built_in)}")
        if root and root not in sys.path:
            sys.path.append(root)
        try:
            found = getattr(import_module(module), attribute)
        except Exception as error:  # a user's module may raise anything
            raise InputError(
                f"cannot import the {self.key} '{name}': {describe_exception(error)}"
            ) from error
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise InputError(
                f"the {self.key} '{name}' is not a subclass of fl_sim.{self.base.__name__}."
            )
        return found

    def create(self, settings: Settings, root: str = "") -> Base:
        kind: Any = self.find(settings, root)
        name, arguments = getattr(settings, self.key), getattr(settings, f"{self.key}_args")
        if self.is_built_in(settings) and kind is not self.built_in[name]:
            name = f"{name} with form={arguments['form']}"
        known = [field.name for field in dataclasses.fields(kind)]
        for given in arguments:
            if given not in known:
                hint = suggestion(dashed(given), map(dashed, known))
                raise InputError(f"the {self.key} {name} has no argument '{dashed(given)}'. {hint}")
        try:
            made: Base = TypeAdapter(kind).validate_python(arguments)
        except ValidationError as error:
            raise InputError(f"{self.key}-args of {name}: {describe_invalid(error)}") from error
        except PydanticUserError as error:
            raise InputError(
                f"the fields of {name} must be numbers, text or lists: {error}"
            ) from error
        return made

    def is_built_in(self, settings: Settings) -> bool:
        return getattr(settings, self.key) in self.built_in

    def root(self, settings: Settings) -> str:
        """The folder from which other processes can import a user's class."""
        if self.is_built_in(settings):
            return ""
        module = getattr(settings, self.key).partition(":")[0]
        file = Path(getattr(sys.modules[module], "__file__", None) or "main").absolute()
        return str(file.parents[module.count(".") + (file.stem == "__init__")])

    def code(self, settings: Settings, root: str = "", as_loaded: bool = False) -> str:
        """A hash of a user's class. A built-in one has none."""
        read = loaded_code_digest if as_loaded else code_digest
        name = getattr(settings, self.key)
        return "" if self.is_built_in(settings) else read(self.find(settings, root), name)

    def spelt_out(self, settings: Settings, root: str = "") -> Settings:
        """With a built-in class's defaults, so that a run records the values that it used."""
        made: Any = self.create(settings, root)
        if not self.is_built_in(settings):
            return settings
        arguments = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in dataclasses.asdict(made).items()
            if value is not None
        }
        return settings.model_copy(update={f"{self.key}_args": arguments})
