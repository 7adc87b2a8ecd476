"""The training stages of a relation model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import nn

from sgg.config.training import Schedule
from sgg.modeling.base import RelationModel
from sgg.modeling.detectors.base import QueryDetector
from sgg.modeling.entity_builder import EntityBuilder
from sgg.modeling.stages import Stage
from sgg.structures.batch import Batch
from sgg.structures.losses import LossDict


def _compute_losses(model: RelationModel, builder: EntityBuilder, batch: Batch) -> LossDict:
    return model.losses(builder.build_entities(batch), batch.targets)


def build_relation_stages(
    model: RelationModel,
    builder: EntityBuilder,
    schedule: Schedule,
    validate: Callable[[EntityBuilder], float],
) -> Iterator[Stage]:
    """Yield the stages that train `model` for `builder.task`, with its part of the detector.

    Args:
        validate: Returns the model's validation score on the entities of a stage's builder.
    """
    module: nn.Module = model
    lr_multipliers, trains = model.get_lr_multipliers(), model.trains_detector
    if builder.detector and trains != "none":
        detector: QueryDetector = builder.detector.require_capability(QueryDetector)
        part, part_multipliers = detector.get_trainable_part(trains)
        module, lr_multipliers = nn.ModuleList([model, part]), lr_multipliers | part_multipliers
    schedules = model.get_stage_schedules(builder.task, schedule)
    for index, (task, stage_schedule) in enumerate(schedules):
        stage_builder = replace(builder, task=task, trains_detector=trains)
        yield Stage(
            f"for {task.heading}" if index else "",
            module,
            partial(_compute_losses, model, stage_builder),
            stage_schedule,
            lr_multipliers,
            stage_builder.feature_names,
            task=task,
            validate=partial(validate, stage_builder),
        )
