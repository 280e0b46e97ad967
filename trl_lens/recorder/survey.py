"""What the ranks find out about the model, and agree on, before the first step."""

from collections import Counter
from dataclasses import replace

from torch import nn

from trl_lens.anatomy.anatomy import Anatomy
from trl_lens.ranks.census import Census, take_census
from trl_lens.ranks.group import Ranks
from trl_lens.ranks.shards import fsdp_modules
from trl_lens.recorder.setup import Setup
from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import BLOCKS


def with_first_settings(setup: Setup, ranks: Ranks) -> Setup:
    """The machines of a job may differ in their environment."""
    first = ranks.gather(setup.settings.model_dump(), "the settings")[0]
    return replace(setup, settings=setup.settings.model_copy(update=first))


def survey(setup: Setup, ranks: Ranks) -> tuple[Anatomy, Census]:
    model, pattern = setup.model, setup.settings.blocks
    for module in fsdp_modules(model):
        module.reshard()  # After an evaluation, gathered weights may stand in for the real ones.
    census = take_census(model, ranks, setup.storage, readable=not setup.unreadable_weights)
    if census.names_collide:
        stage = f"stage_{census.stages[ranks.index]}"
        model = nn.Module()
        model.add_module(stage, setup.model)
        pattern = pattern and ",".join(f"{stage}.{part.strip()}" for part in pattern.split(","))
    return Anatomy(model, pattern), census


def describe_blocks(anatomy: Anatomy, ranks: Ranks, step: int) -> Frame | None:
    """The blocks of all stages, each tower's counted from 0."""
    everyone = ranks.gather({block.name: block.tower for block in anatomy.blocks}, "the blocks")
    towers = {name: tower for own in everyone for name, tower in own.items()}
    seen: Counter[str] = Counter()
    depths = []
    for tower in towers.values():
        depths.append(seen[tower])
        seen[tower] += 1
    if not towers:
        return None
    return BLOCKS.at(step, block=list(towers), tower=list(towers.values()), depth=depths)
