"""Commands whose flags are settings."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import click
import typer
from pydantic import TypeAdapter, ValidationError
from typer.core import TyperCommand

from fl_sim.settings.fields import RawSettings, Settings, about
from fl_sim.settings.layers import normalize
from fl_sim.settings.spelling import dashed
from fl_sim.utils.errors import InputError, suggestion

Action = Callable[..., None]

_SWITCHES = {
    f"--{dashed(key)}" for key, field in Settings.model_fields.items() if field.annotation is bool
}


class Command(TyperCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click would take one flag for another's value, and has no switch that may take one."""
        options = [one for one in self.get_params(ctx) if isinstance(one, click.Option)]
        takes_value = {flag: not one.is_flag for one in options for flag in one.opts}
        words = list(args)
        for at, word in enumerate(words[: words.index("--") if "--" in words else None]):
            if word.startswith("--") and (flag := word.partition("=")[0]) not in takes_value:
                raise InputError(f"unknown setting '{flag}'. {suggestion(flag, takes_value)}")
            following = words[at + 1] if at + 1 < len(words) else "--"
            if word in _SWITCHES and not _is_boolean(following):
                words[at] = f"{word}=true"
            elif takes_value.get(word) and (following.startswith("--") or following == "-h"):
                raise click.UsageError(f"{word} needs a value", ctx)
        return super().parse_args(ctx, words)


def _is_boolean(word: str) -> bool:
    try:
        TypeAdapter(bool).validate_python(word)
    except ValidationError:
        return False
    return True


def with_settings(
    keys: Sequence[str] = tuple(Settings.model_fields), required: Sequence[str] = ()
) -> Callable[[Action], Action]:
    """Gives a command a flag for each key, and passes it those that were given as `given`."""

    def flag(key: str) -> inspect.Parameter:
        default, is_switch = Settings.model_fields[key].default, f"--{dashed(key)}" in _SWITCHES
        # A command with only some of the flags takes the others' values from a run.
        shown = default and not is_switch and len(keys) == len(Settings.model_fields)
        option = typer.Option(
            f"--{dashed(key)}",
            help=about(key).meaning + (f" (default {default})" if shown else ""),
            metavar="true|false" if is_switch else "VALUE",
            rich_help_panel=about(key).group,
            show_default=False,
        )
        return inspect.Parameter(
            key,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if key in required else None,
            annotation=Annotated[str | None, option],
        )

    def decorate(action: Action) -> Action:
        def command(**values: Any) -> None:
            given: RawSettings = normalize({key: values.pop(key) for key in keys}, Path.cwd())
            action(given=given, **values)

        own = [p for p in inspect.signature(action).parameters.values() if p.name != "given"]
        command.__signature__ = inspect.Signature([*own, *map(flag, keys)])  # type: ignore[attr-defined]
        command.__name__, command.__doc__, command.__annotations__ = (
            action.__name__,
            action.__doc__,
            {},
        )
        return command

    return decorate


def absolute_path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def path_argument(metavar: str, meaning: str) -> Any:
    return typer.Argument(metavar=metavar, parser=absolute_path, help=meaning, show_default=False)


def path_option(meaning: str) -> Any:
    return typer.Option(metavar="DIR", parser=absolute_path, help=meaning, show_default=False)
