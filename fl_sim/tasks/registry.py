"""The tasks that the setting `task` can name."""

from dataclasses import replace

from fl_sim.metrics.breakdown import ScoreOptions
from fl_sim.protocol.job import Job
from fl_sim.settings.fields import Settings
from fl_sim.tasks.multi_label import MultiLabel
from fl_sim.tasks.segmentation import Segmentation
from fl_sim.tasks.single_label import SingleLabel
from fl_sim.tasks.task import Task
from fl_sim.utils.errors import InputError, suggestion

TASKS: dict[str, Task] = {task.name: task for task in (SingleLabel(), MultiLabel(), Segmentation())}


def task_for(settings: Settings) -> Task:
    if settings.task not in TASKS:
        raise InputError(f"unknown task '{settings.task}'. {suggestion(settings.task, TASKS)}")
    return TASKS[settings.task]


def score_options(job: Job) -> ScoreOptions:
    options = ScoreOptions.of(task_for(job.settings), job.settings, job.classes)
    return replace(options, examples=job.examples)


def noised_table_names(job: Job, split: str) -> tuple[str, ...]:
    """Name the tables that a site with a privacy limit sends for a split."""
    layout = task_for(job.settings).noised_layout(len(job.classes))
    return layout.names(split, job.settings.select_by)
