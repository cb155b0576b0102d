from fl_sim.site.watchdog import Watchdog


def test_a_supernode_has_given_up_when_its_log_ends_in_an_error_and_stays_so(tmp_path):
    (log := tmp_path / "flower.log").write_text("\x1b[91mERROR \x1b[0m:  of an earlier process\n")
    watchdog, verdicts = Watchdog(log, patience=0), []
    for line in ("", "\x1b[91mERROR \x1b[0m: timed out\nmore", "\x1b[92mINFO \x1b[0m: Sending"):
        with log.open("a") as file:
            print(line, file=file)
        verdicts.append([watchdog.has_given_up(), watchdog.has_given_up()])
    assert verdicts == [[False, False], [False, True], [False, False]]
