"""The text of `fl-sim status`, for a server or a site."""

import shlex
from contextlib import suppress
from pathlib import Path

from fl_sim.deployment import launches
from fl_sim.deployment.kits import ServerKit
from fl_sim.io.files import read_json
from fl_sim.io.locks import is_held
from fl_sim.privacy.keys import Keyring
from fl_sim.settings.layers import format_value
from fl_sim.site.approvals import Approvals
from fl_sim.site.budget_report import describe_spending
from fl_sim.site.history import PastRun, past_runs
from fl_sim.site.ipc import Activity, IpcDirectory
from fl_sim.site.privacy_ledger import Account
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
    rows = [[file.stem, *_server_run_row(file, file.stem in active)] for file in files]
    header = ["run", "method", "rounds", "state", "folder"]
    lines.append(aligned([header, *rows], numbers=False) if rows else "no runs yet")
    if None in active:  # a launch that has no run yet
        lines.append("a command is asking the sites to join a run")
    return "\n\n".join(lines)


def _server_run_row(file: Path, is_active: bool) -> list[str]:
    folder = Path(read_json(file)["folder"])
    with suppress(InputError, KeyError, TypeError):
        plan = read_json(folder / "run.json")
        state = read_json(folder / "summary.json")["status"]
        if plan["job"]["run_id"] == file.stem:
            metrics = folder / "metrics.jsonl"
            done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
            rounds = f"{done} of {sum(phase['rounds'] for phase in plan['phases'])}"
            if state == "running" and not is_active:
                state = "interrupted"
            return [plan["job"]["settings"]["method"], rounds, state, str(folder)]
    return ["", "", "moved or removed", str(folder)]


def site_status(state: SiteState) -> str:
    ipc = IpcDirectory(state)
    is_running = is_held(state.path)
    if not is_running:
        connection = "not running"
    elif ipc.get("connected"):
        connection = "running, and connected"
    else:
        connection = "running, but not connected"
    name = state.read_info()["name"]
    policy = format_value(state.read_policy().as_written()) or "none"
    runs = _site_runs_table(state, ipc.last_activity() if is_running else None)
    keys = describe_keys(state.keyring(name))
    overview = [f"site {name}: {connection}", f"policy: {policy}", *describe_spending(state), keys]
    return "\n\n".join(["\n".join(overview), runs, *_describe_requests(state)])


def _site_runs_table(state: SiteState, activity: Activity | None) -> str:
    accounts = state.read_ledger().runs
    rows: list[list[object]] = []
    for run in reversed(past_runs(state, activity.run if activity else "")):
        account = accounts.get(run.id)
        stage = _stage(run, activity, account)
        has_model = "yes" if run.has_model else "no"
        rows.append([run.id, run.last_round, stage, has_model, _epsilon_spent(account)])
    header = ["run", "round", "state", "model here", "epsilon"]
    return aligned([header, *rows], numbers=False) if rows else "no runs yet"


def _epsilon_spent(account: Account | None) -> str:
    if account is None:
        return "-"
    epsilon = f"{account.epsilon:.3g}"
    return f"{epsilon}, with shared noise" if account.shares_noise else epsilon


def _describe_requests(state: SiteState) -> list[str]:
    approvals = Approvals(state)
    waiting = [
        f"waiting for approval: {request['summary']}\n"
        f"To approve it: fl-sim approve {shlex.quote(str(state.path))} {request['id']}"
        for request in approvals.waiting()
    ]
    unused = [
        f"approved, and not yet begun: {request['id']}, {request['summary'].splitlines()[0]}"
        for request in approvals.unused()
    ]
    return waiting + unused


def _stage(run: PastRun, activity: Activity | None, account: Account | None) -> str:
    if activity and activity.run == run.id and not activity.ends_run:
        return "running"
    if run.finished:
        return "finished"
    return "ended" if account and account.ended else "unfinished"


def describe_keys(keys: Keyring) -> str:
    return (
        f"this site's fingerprint: {shlex.quote(keys.name)}={keys.fingerprint}\n"
        f"pinned sites: {listing(keys.pins(), most=100) or 'none'}"
    )
