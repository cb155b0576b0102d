"""Reading a command's flags."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from fl_sim.basics.errors import InputError, suggestion
from fl_sim.config import RawSettings, Settings, dashed, normalize


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def add_settings(
        self,
        keys: Sequence[str] = tuple(Settings.model_fields),
        required: Sequence[str] = (),
        defaults: bool = True,
    ) -> None:
        group = self.add_argument_group("settings")
        for key in keys:
            field = Settings.model_fields[key]
            switch = field.annotation is bool
            default = (
                f" (default {field.default})" if defaults and field.default and not switch else ""
            )
            group.add_argument(
                f"--{dashed(key)}",
                default=argparse.SUPPRESS,
                required=key in required,
                metavar="true|false" if switch else "VALUE",
                nargs="?" if switch else None,
                const="true" if switch else None,
                help=f"{field.description}{default}",
            )

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        flags = [flag for action in self._actions for flag in action.option_strings]
        for word in words:
            if word == "--":
                break
            if word.startswith("--") and (flag := word.partition("=")[0]) not in flags:
                raise InputError(f"unknown setting '{flag}'. {suggestion(flag, flags)}")
        return self.parse_intermixed_args(words)


def absolute_path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def given_settings(arguments: argparse.Namespace) -> RawSettings:
    return normalize(
        {k: v for k, v in vars(arguments).items() if k in Settings.model_fields}, Path.cwd()
    )
