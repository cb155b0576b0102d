"""Internal: defines `fl_sim.Site`, the client SDK."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from torch.utils.data import Dataset

from fl_sim.data.decoding.grey_levels import Greys
from fl_sim.data.sources.torch_datasets import copy_dataset
from fl_sim.deployment.kits import SiteKit
from fl_sim.export.exporting import site_model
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

    `data` is a Dataset of (PIL or uint8 image, label) pairs, or a path that `--data` would take.
    Labels are class names, or indices into `classes` or the Dataset's own `classes`.
    `on_progress` is called, on a background thread, with each entry of the site's log.
    `policy` is a TOML file as `--policy` takes it, or a mapping of the same keys.
    `approve` is called likewise with each run's `summary` and `settings`, and only True admits it.
    Further settings are the site's own, as `fl-sim site` takes them: `device`, `columns` and so on.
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
        for key in settings.keys() - set(SITE_KEYS):
            raise InputError(f"'{key}' is not a site's setting. {suggestion(key, SITE_KEYS[1:])}")
        if approve is not None and not callable(approve):
            raise InputError("`approve` should be a function that takes a run's description.")
        rules = read_policy(
            policy if isinstance(policy, Mapping | None) else Path(policy).expanduser()
        )
        rules = rules.model_copy(update={"approve": rules.approve or approve is not None})
        site_kit = SiteKit(Path(kit).expanduser().absolute())
        self.name: str = site_kit.name
        self._state = SiteState(
            Path(state).expanduser().absolute() if state else site_kit.default_state
        )
        self._on_progress = on_progress or (lambda _: None)
        self._thread: threading.Thread | None = None
        self._outcome: Future[str | None] = Future()
        if not isinstance(data, str | os.PathLike):
            with exclusive(self._state.path):
                data = copy_dataset(
                    data,
                    classes,
                    self._state.path / "dataset",
                    Greys.of(validate(normalize(settings, Path.cwd()))),
                )
        own = normalize({**settings, "data": data}, Path.cwd())
        approver = approve and (lambda request: approve(request) is True)
        self._node = Node(site_kit, self._state, own, rules, approver)
        self._node.check_data()

    def run(self) -> ExportedModel:
        """Take part in one run, and return this site's personalized model."""
        with self:
            return self.wait()

    def start(self) -> Self:
        """Join in the background, until one run has finished or `stop` is called."""
        if self._thread and self._thread.is_alive():
            raise RunError(f"the site {self.name} is running already.")
        lock = ExitStack()
        lock.enter_context(exclusive(self._state.path))
        self._node.stopping.clear()
        self._outcome = Future()
        self._thread = threading.Thread(
            target=self._serve, args=(lock,), name="fl-sim site", daemon=True
        )
        self._thread.start()
        return self

    def wait(self, timeout: float | None = None) -> ExportedModel:
        """The model, once the run has finished. After `timeout` seconds it raises TimeoutError."""
        if self._thread is None:
            raise RunError(f"the site {self.name} has not been started.")
        if (run_id := self._outcome.result(timeout)) is None:
            raise RunError(f"the site {self.name} was stopped before a run finished.")
        return site_model(self._state, run_id)

    def stop(self) -> None:
        """Leave, with no process left behind. The site can rejoin the same run with its state."""
        self._node.stopping.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def model(self, run: str | None = None) -> ExportedModel:
        """The personalized model that was last evaluated here, or in the run with that id.

        If it is not a finished run's last, its `warnings` and the log say so.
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
            self._outcome.set_result(run_id)
        except Exception as error:  # `wait` raises it in the host's thread
            self._outcome.set_exception(error)
