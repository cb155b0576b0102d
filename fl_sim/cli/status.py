"""What `fl-sim status` says of a server or a site."""

import shlex
from contextlib import suppress
from pathlib import Path

from fl_sim.deployment import launches
from fl_sim.deployment.kits import ServerKit
from fl_sim.io.files import read_json
from fl_sim.io.locks import is_held
from fl_sim.privacy.keys import Keyring
from fl_sim.settings.layers import shown
from fl_sim.site.approvals import Approvals
from fl_sim.site.history import PastRun, past_runs
from fl_sim.site.ipc import IpcDirectory, Work
from fl_sim.site.ledger import Account
from fl_sim.site.privacy_spent import describe_spending
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.terminal import aligned


def server_status(kit: ServerKit) -> str:
    serving = kit.serving() or {}
    connected = serving.get("connected", {})
    lines = [f"server at {kit.address}: {'running' if serving else 'not running'}"]
    rows = [
        [site, f"connected since {connected[site]}" if site in connected else "not connected"]
        for site in kit.sites()
    ]
    lines.append(aligned([["site", "connection"], *rows], numbers=False) if rows else "no sites")
    active = [launch.record().get("run") for launch in launches.running(kit)]
    files = sorted(kit.runs_folder.glob("*.json"), key=lambda file: -file.stat().st_mtime_ns)
    rows = [[file.stem, *_about_run(file, file.stem in active)] for file in files]
    header = ["run", "method", "rounds", "state", "folder"]
    lines.append(aligned([header, *rows], numbers=False) if rows else "no runs yet")
    return "\n\n".join(lines + ["a command is asking the sites to join a run"] * (None in active))


def _about_run(file: Path, is_active: bool) -> list[str]:
    folder = Path(read_json(file)["folder"])
    with suppress(InputError, KeyError, TypeError):
        plan, state = read_json(folder / "run.json"), read_json(folder / "summary.json")["status"]
        if plan["job"]["run_id"] == file.stem:
            metrics = folder / "metrics.jsonl"
            done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
            rounds = f"{done} of {sum(phase['rounds'] for phase in plan['phases'])}"
            state = "interrupted" if state == "running" and not is_active else state
            return [plan["job"]["settings"]["method"], rounds, state, str(folder)]
    return ["", "", "moved or removed", str(folder)]


def site_status(state: SiteState) -> str:
    ipc, is_running = IpcDirectory(state), is_held(state.path)
    how = "running, and connected" if ipc.get("connected") else "running, but not connected"
    lines = [
        f"site {state.read_about()['name']}: {how if is_running else 'not running'}\n"
        f"policy: {shown(state.read_policy().as_written()) or 'none'}"
    ]
    work, accounts = ipc.work() if is_running else None, state.read_ledger().runs
    runs = past_runs(state, work.run if work else "")
    keys = describe_keys(state.keyring(state.read_about()["name"]))
    lines[0] = "\n".join([lines[0], *describe_spending(state), keys])
    spent = {
        run: f"{one.epsilon:.3g}{', with shared noise' if one.shares_noise else ''}"
        for run, one in accounts.items()
    }
    rows = [
        [
            run.id,
            run.last_round,
            _stage(run, work, accounts.get(run.id)),
            "yes" if run.has_model else "no",
            spent.get(run.id, "-"),
        ]
        for run in reversed(runs)
    ]
    header = ["run", "round", "state", "model here", "epsilon"]
    lines.append(aligned([header, *rows], numbers=False) if rows else "no runs yet")
    lines += [
        f"waiting for approval: {request['summary']}\n"
        f"To approve it: fl-sim approve {shlex.quote(str(state.path))} {request['id']}"
        for request in Approvals(state).waiting()
    ]
    lines += [
        f"approved, and not yet begun: {request['id']}, {request['summary'].splitlines()[0]}"
        for request in Approvals(state).unused()
    ]
    return "\n\n".join(lines)


def _stage(run: PastRun, work: Work | None, account: Account | None) -> str:
    if work and work.run == run.id and not work.ends_run:
        return "running"
    if run.finished:
        return "finished"
    return "ended" if account and account.ended else "unfinished"


def describe_keys(keys: Keyring) -> str:
    return (
        f"this site's fingerprint: {shlex.quote(keys.name)}={keys.fingerprint}\n"
        f"pinned sites: {listing(keys.pins(), most=100) or 'none'}"
    )
