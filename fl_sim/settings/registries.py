"""Creating the object that a setting such as `method` and its `-args` describe."""

import dataclasses
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any, Generic, TypeVar

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fl_sim.settings.fields import Settings
from fl_sim.settings.spelling import dashed, describe_invalid
from fl_sim.utils.code_hashes import code_digest, import_root, loaded_code_digest
from fl_sim.utils.errors import InputError, describe_exception, suggestion

Base = TypeVar("Base")


@dataclasses.dataclass(frozen=True)
class Registry(Generic[Base]):
    """The built-in classes that one setting can name, and the loader of a user's own."""

    key: str
    """The setting's name, such as "method"."""
    base: type[Base]
    """A frozen dataclass, whose subclasses' fields are their arguments."""
    built_in: Mapping[str, type[Base]]
    forms: Mapping[tuple[str, str], type[Base]] = dataclasses.field(default_factory=dict)
    """Variants with other arguments and defaults, by name and the value of the argument `form`."""

    @property
    def _words(self) -> str:
        return self.key.replace("_", " ")

    def find(self, settings: Settings, root: str = "") -> type[Base]:
        """Return the class. A user's module is looked for on Python's path, then in `root`."""
        name = getattr(settings, self.key)
        if name in self.built_in:
            form = getattr(settings, f"{self.key}_args").get("form")
            return self.forms.get((name, str(form)), self.built_in[name])
        module, colon, attribute = name.partition(":")
        if not colon:
            raise InputError(f"unknown {self._words} '{name}'. {suggestion(name, self.built_in)}")
        if root and root not in sys.path:
            sys.path.append(root)
        try:
            found = getattr(import_module(module), attribute)
        except Exception as error:  # a user's module may raise anything
            raise InputError(
                f"cannot import the {self._words} '{name}': {describe_exception(error)}"
            ) from error
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise InputError(
                f"the {self._words} '{name}' is not a subclass of fl_sim.{self.base.__name__}."
            )
        return found

    def create(self, settings: Settings, root: str = "") -> Base:
        """Validate the arguments, and return an instance of the class."""
        cls: Any = self.find(settings, root)
        name, arguments = getattr(settings, self.key), getattr(settings, f"{self.key}_args")
        if self.is_built_in(settings) and cls is not self.built_in[name]:
            name = f"{name} with form={arguments['form']}"
        known = [field.name for field in dataclasses.fields(cls)]
        for given in arguments:
            if given not in known:
                hint = suggestion(dashed(given), map(dashed, known))
                raise InputError(
                    f"the {self._words} {name} has no argument '{dashed(given)}'. {hint}"
                )
        try:
            instance: Base = TypeAdapter(cls).validate_python(arguments)
        except ValidationError as error:
            raise InputError(
                f"{dashed(self.key)}-args of {name}: {describe_invalid(error)}"
            ) from error
        except PydanticUserError as error:
            raise InputError(
                f"the fields of {name} must be numbers, text or lists: {error}"
            ) from error
        return instance

    def is_built_in(self, settings: Settings) -> bool:
        return getattr(settings, self.key) in self.built_in

    def root(self, settings: Settings) -> str:
        """Return the folder from which other processes can import a user's class."""
        if self.is_built_in(settings):
            return ""
        return import_root(getattr(settings, self.key))

    def code(self, settings: Settings, root: str = "", as_loaded: bool = False) -> str:
        """Return a hash of a user's class, or "" for a built-in one."""
        if self.is_built_in(settings):
            return ""
        hash_code = loaded_code_digest if as_loaded else code_digest
        return hash_code(self.find(settings, root), getattr(settings, self.key))

    def with_default_arguments(self, settings: Settings, root: str = "") -> Settings:
        """Add a built-in class's default arguments, so that a run records the values it used."""
        instance: Any = self.create(settings, root)
        if not self.is_built_in(settings):
            return settings
        arguments = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in dataclasses.asdict(instance).items()
            if value is not None
        }
        return settings.model_copy(update={f"{self.key}_args": arguments})
