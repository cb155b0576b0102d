"""Internal: defines `fl_sim.Site`, the client SDK."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from torch.utils.data import Dataset

from fl_sim.data.decoding.grey_levels import IntensityScaling
from fl_sim.data.sources.torch_datasets import copy_dataset
from fl_sim.deployment.kits import SiteKit
from fl_sim.export.from_site import site_model
from fl_sim.export.standalone import ExportedModel
from fl_sim.io.locks import exclusive
from fl_sim.reports.site_report import write_cases_on_finishing
from fl_sim.settings.fields import SITE_KEYS, validate
from fl_sim.settings.layers import normalize
from fl_sim.site.node import Node
from fl_sim.site.policy import read_policy
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import InputError, RunError, suggestion

PathLike = str | os.PathLike[str]


class Site:
    """One site of a federation, inside your own program.

    Creating it reads and checks the data. Use `run` to take part in one run, or `start`, `wait` and
    `stop` to do so in the background. As a context manager, it starts on entry and stops on exit.

    Args:
        kit: The site's kit, a folder that `fl-sim provision` made.
        data: A Dataset of (PIL or uint8 image, label) pairs, or a path that `--data` would take.
            Labels are class names, or indices into `classes` or the Dataset's own `classes`.
        classes: The class names of a Dataset, in label order.
        state: The folder for the site's keys, ledger and models. By default it is KIT/state.
        on_progress: A function that is called, on a background thread, with each entry of the
            site's log.
        policy: A TOML file as `--policy` takes it, or a mapping of the same keys.
        approve: A function that is called, on a background thread, with a dictionary of each run's
            `summary` and `settings`. The site joins the run only if it returns True.
        **settings: The site's own settings, as `fl-sim site` takes them, such as `device` and
            `columns`.

    Attributes:
        name: The site's name, from its kit.

    Raises:
        InputError: If the kit, the data, the policy or a setting is wrong.
    """

    def __init__(
        self,
        kit: PathLike,
        data: Dataset[Any] | Sequence[Any] | PathLike,
        *,
        classes: Sequence[str] | None = None,
        state: PathLike | None = None,
        on_progress: Callable[[dict[str, Any]], None] | None = None,
        policy: PathLike | Mapping[str, Any] | None = None,
        approve: Callable[[dict[str, Any]], bool] | None = None,
        **settings: Any,
    ) -> None:
        for key in settings:
            if key not in SITE_KEYS:
                hint = suggestion(key, SITE_KEYS[1:])  # the first is `data`, a parameter here
                raise InputError(f"'{key}' is not a site's setting. {hint}")
        if approve is not None and not callable(approve):
            raise InputError("`approve` should be a function that takes a run's description.")
        if not isinstance(policy, Mapping | None):
            policy = Path(policy).expanduser()
        site_policy = read_policy(policy)
        if approve is not None:
            site_policy = site_policy.model_copy(update={"approve": True})
        site_kit = SiteKit(Path(kit).expanduser().absolute())
        self.name: str = site_kit.name
        self._state = SiteState(
            Path(state).expanduser().absolute() if state else site_kit.default_state
        )
        self._on_progress = on_progress or (lambda _: None)
        self._thread: threading.Thread | None = None
        self._finished_run: Future[str | None] = Future()
        if not isinstance(data, str | os.PathLike):
            with exclusive(self._state.path):
                greys = IntensityScaling.of(validate(normalize(settings, Path.cwd())))
                data = copy_dataset(data, classes, self._state.path / "dataset", greys)
        site_settings = normalize({**settings, "data": data}, Path.cwd())
        approver = approve and (lambda request: approve(request) is True)
        self._node = Node(site_kit, self._state, site_settings, site_policy, approver)
        self._node.check_data()

    def run(self) -> ExportedModel:
        """Take part in one run, and wait for it to finish.

        Returns:
            This site's personalized model.

        Raises:
            InputError: If the site's state or data cannot be used.
            RunError: If the site cannot join the server, or the run or the site is stopped.
        """
        with self:
            return self.wait()

    def start(self) -> Self:
        """Join in the background, until one run has finished or `stop` is called.

        Returns:
            This site.

        Raises:
            InputError: If another process is using the site's state.
            RunError: If the site is running already.
        """
        if self._thread and self._thread.is_alive():
            raise RunError(f"the site {self.name} is running already.")
        lock = ExitStack()
        lock.enter_context(exclusive(self._state.path))
        self._node.stopping.clear()
        self._finished_run = Future()
        self._thread = threading.Thread(
            target=self._serve, args=(lock,), name="fl-sim site", daemon=True
        )
        self._thread.start()
        return self

    def wait(self, timeout: float | None = None) -> ExportedModel:
        """Wait for the run to finish, and raise any error that ended the site.

        Args:
            timeout: The longest time to wait, in seconds. By default there is no limit.

        Returns:
            This site's personalized model.

        Raises:
            TimeoutError: If the time runs out. The site goes on running.
            InputError: If the site's state or data cannot be used.
            RunError: If the site was not started or cannot join the server, or the run or the site
                is stopped.
        """
        if self._thread is None:
            raise RunError(f"the site {self.name} has not been started.")
        run_id = self._finished_run.result(timeout)
        if run_id is None:
            raise RunError(f"the site {self.name} was stopped before a run finished.")
        return site_model(self._state, run_id)

    def stop(self) -> None:
        """Leave the federation and end the site's processes. It can rejoin the same run later."""
        self._node.stopping.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def model(self, run: str | None = None) -> ExportedModel:
        """Return a personalized model that was evaluated on this site.

        Args:
            run: A run's id, or the start of it. By default it is the latest run with a model.

        Returns:
            The run's last evaluated model. If that is not the final model of a finished run, its
                `warnings` and the log say so.

        Raises:
            InputError: If the site holds no model, or `run` does not match exactly one.
        """
        return site_model(self._state, run)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _on_sent(self, entry: dict[str, Any]) -> None:
        write_cases_on_finishing(self._state, entry)
        self._on_progress(entry)

    def _serve(self, lock: ExitStack) -> None:
        try:
            with lock:
                run_id = self._node.serve(self._on_sent, once=True)
            self._finished_run.set_result(run_id)
        except Exception as error:  # `wait` raises it in the host's thread
            self._finished_run.set_exception(error)
