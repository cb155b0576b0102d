"""Requests to approve a run. They are files, so that any of the owner's processes can answer."""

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
"""How long an instruction waits for an answer before the server is told to ask again."""
_EXPIRY_SECONDS = 3 * 24 * 3600  # a weekend
_MIN_ID_LENGTH = 8

Request = dict[str, Any]


@dataclass(frozen=True)
class Approvals:
    """A site's requests. A file's suffix is its request's stage: `asked`, `yes` or `no`."""

    state: SiteState

    def require(self, job: Job, describe: Callable[[], str], query: str = "") -> None:
        """Raise unless a person has approved the job, and file a request if there is none.

        An approval is good for one run: the first job that has a run id uses it up. `query` is a
        hash of what is asked, if that is no run.
        """
        settings = job.settings
        derived = ("classes", "side", "limits")  # these follow from what the sites answer
        terms = {key: value for key, value in job.terms().items() if key not in derived}
        name = query or digest(terms, settings.rounds)
        used = self.state.run(job.run_id) / f"approved-{name}.json"
        if job.run_id and used.exists():
            return
        self._remove_expired()
        if not any(self._file(name, stage).exists() for stage in ("asked", "yes", "no")):
            request = {"id": name, "summary": describe(), "sites": job.clients}
            write_json(self._file(name, "asked"), request | {"settings": settings.as_written()})
        self._wait_for_answer(name)
        if not self._file(name, "yes").exists():
            self._file(name, "no").unlink(missing_ok=True)  # so that the operator may ask again
            raise RefusalError("asks a person to approve each run, who has declined this one.")
        if job.run_id:
            used.parent.mkdir(parents=True, exist_ok=True)
            self._file(name, "yes").replace(used)

    def waiting(self) -> list[Request]:
        return self._requests("asked")

    def unused(self) -> list[Request]:
        """List the approved requests whose runs have not begun."""
        return self._requests("yes")

    def answer(self, name: str, approved: bool) -> None:
        """Answer the request whose id starts with `name`. Declining also withdraws an approval."""
        stages = ("asked",) if approved else ("asked", "yes")
        for stage in stages:
            ids = [request["id"] for request in self._requests(stage)]
            matching = [request_id for request_id in ids if request_id.startswith(name)]
            if len(matching) == 1 and len(name) >= _MIN_ID_LENGTH:
                file = self._file(matching[0], stage)
                file.touch()  # the answer's expiry counts from here
                file.replace(self._file(matching[0], "yes" if approved else "no"))
                return
        names = listing(request["id"] for request in self.waiting())
        raise InputError(f"no request '{name}' is waiting. Waiting: {names or 'none'}.")

    def _wait_for_answer(self, name: str) -> None:
        deadline = time.monotonic() + ANSWER_SECONDS
        while self._file(name, "asked").exists():
            if time.monotonic() > deadline:
                raise UndecidedError(f"it waits for a person there to approve the request {name}.")
            time.sleep(0.05)

    def _requests(self, stage: str) -> list[Request]:
        requests = []
        for file in sorted(self.state.path.glob(f"approvals/*.{stage}")):
            with suppress(InputError):  # it was answered this instant
                request = read_json(file)
                if not _has_expired(file):
                    requests.append(request)
        return requests

    def _remove_expired(self) -> None:
        for file in filter(_has_expired, self.state.path.glob("approvals/*")):
            file.unlink(missing_ok=True)

    def _file(self, name: str, stage: str) -> Path:
        return self.state.path / "approvals" / f"{name}.{stage}"


def _has_expired(file: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - file.stat().st_mtime > _EXPIRY_SECONDS
    return False
