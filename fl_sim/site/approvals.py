"""Runs that wait for a person, as files, so that any process of the site's owner can answer."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_sim.io.files import read_json, write_json
from fl_sim.protocol.job import Job
from fl_sim.site.policy import RefusalError
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import InputError, UndecidedError, listing
from fl_sim.utils.seeds import digest

ANSWER_SECONDS = 5.0
"""For how long a task waits. Then the server is told to ask again."""
_LASTING_SECONDS = 3 * 24 * 3600  # a weekend
_SHORTEST_ID = 8

Request = dict[str, Any]


@dataclass(frozen=True)
class Approvals:
    state: SiteState

    def require(self, job: Job, describe: Callable[[], str]) -> None:
        """An approval is for one run: the first that has an id uses it up."""
        settings = job.settings
        answered = ("classes", "side", "limits")  # these follow from what the sites answer
        terms = {key: one for key, one in job.terms().items() if key not in answered}
        name = digest(terms, settings.rounds)
        used = self.state.run(job.run_id) / f"approved-{name}.json"
        if job.run_id and used.exists():
            return
        self._expire()
        if not any(self._file(name, stage).exists() for stage in ("asked", "yes", "no")):
            request = {"id": name, "summary": describe(), "sites": job.clients}
            write_json(self._file(name, "asked"), request | {"settings": settings.as_written()})
        deadline = time.monotonic() + ANSWER_SECONDS
        while self._file(name, "asked").exists():
            if time.monotonic() > deadline:
                raise UndecidedError(f"it waits for a person there to approve the request {name}.")
            time.sleep(0.05)
        if not self._file(name, "yes").exists():
            self._file(name, "no").unlink(missing_ok=True)  # so that the operator may ask again
            raise RefusalError("asks a person to approve each run, who has declined this one.")
        if job.run_id:
            used.parent.mkdir(parents=True, exist_ok=True)
            self._file(name, "yes").replace(used)

    def waiting(self) -> list[Request]:
        return self._requests("asked")

    def unused(self) -> list[Request]:
        """Approved, though no run has begun."""
        return self._requests("yes")

    def answer(self, name: str, approved: bool) -> None:
        """Declining also withdraws an approval that is unused."""
        for stage in ("asked", *["yes"] * (not approved)):
            found = [one["id"] for one in self._requests(stage) if one["id"].startswith(name)]
            if len(found) == 1 and len(name) >= _SHORTEST_ID:
                self._file(found[0], stage).touch()
                self._file(found[0], stage).replace(
                    self._file(found[0], "yes" if approved else "no")
                )
                return
        names = listing(request["id"] for request in self.waiting())
        raise InputError(f"no request '{name}' is waiting. Waiting: {names or 'none'}.")

    def _requests(self, stage: str) -> list[Request]:
        requests = []
        for file in sorted(self.state.path.glob(f"approvals/*.{stage}")):
            with suppress(InputError):  # it was answered this instant
                requests += [read_json(file)] * (not _has_expired(file))
        return requests

    def _expire(self) -> None:
        for file in filter(_has_expired, self.state.path.glob("approvals/*")):
            file.unlink(missing_ok=True)

    def _file(self, name: str, stage: str) -> Path:
        return self.state.path / "approvals" / f"{name}.{stage}"


def _has_expired(file: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - file.stat().st_mtime > _LASTING_SECONDS
    return False
