"""Typer helpers for commands whose flags are generated from the settings."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import click
import typer
from pydantic import TypeAdapter, ValidationError
from typer.core import TyperCommand

from fl_sim.settings.fields import RawSettings, Settings, setting_info
from fl_sim.settings.layers import normalize
from fl_sim.settings.spelling import dashed
from fl_sim.utils.errors import InputError, suggestion

Action = Callable[..., None]

_SWITCHES = {
    f"--{dashed(key)}" for key, field in Settings.model_fields.items() if field.annotation is bool
}


class Command(TyperCommand):
    """A command with boolean flags whose value is optional, which Click lacks.

    It also refuses a flag that has no value, where Click would take the next flag for one.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        takes_value = {flag: not option.is_flag for option in options for flag in option.opts}
        words = list(args)
        end = words.index("--") if "--" in words else len(words)
        for index, word in enumerate(words[:end]):
            flag = word.partition("=")[0]
            if word.startswith("--") and flag not in takes_value:
                raise InputError(f"unknown setting '{flag}'. {suggestion(flag, takes_value)}")
            following = words[index + 1] if index + 1 < len(words) else "--"
            if word in _SWITCHES and not _is_boolean(following):
                words[index] = f"{word}=true"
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
    """Give a command a flag for each key. It receives the flags that were used as `given`."""

    def flag(key: str) -> inspect.Parameter:
        info = setting_info(key)
        default = Settings.model_fields[key].default
        is_switch = f"--{dashed(key)}" in _SWITCHES
        # A command with only some of the flags takes the others' values from a run.
        shows_default = default and not is_switch and len(keys) == len(Settings.model_fields)
        option = typer.Option(
            f"--{dashed(key)}",
            help=f"{info.help} (default {default})" if shows_default else info.help,
            metavar="true|false" if is_switch else "VALUE",
            rich_help_panel=info.group,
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
        command.__name__ = action.__name__
        command.__doc__ = action.__doc__
        command.__annotations__ = {}
        return command

    return decorate


def absolute_path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def path_argument(metavar: str, help_text: str) -> Any:
    return typer.Argument(metavar=metavar, parser=absolute_path, help=help_text, show_default=False)


def path_option(help_text: str) -> Any:
    return typer.Option(metavar="DIR", parser=absolute_path, help=help_text, show_default=False)
