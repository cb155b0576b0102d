from fl_sim.cli import console

console()
