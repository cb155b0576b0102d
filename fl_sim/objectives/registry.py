"""From the settings to an objective."""

from fl_sim.objectives.multi_label import MultiLabel
from fl_sim.objectives.objective import Objective
from fl_sim.objectives.single_label import SingleLabel
from fl_sim.settings.fields import Settings


def objective_for(settings: Settings) -> Objective:
    return MultiLabel() if settings.is_multi_label else SingleLabel()
