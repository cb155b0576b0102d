def write_run_report(folder):
    pass
