"""Runs one training command on one rank, from its settings to its result."""

import pickle
from collections.abc import Sequence
from typing import Any

from nemo_aligner.config.load import defaulted_keys, load_settings
from nemo_aligner.config.overrides import Override, literal
from nemo_aligner.config.settings import leaves
from nemo_aligner.errors import Signalled
from nemo_aligner.parallel.launch.handover import pack_by_name
from nemo_aligner.parallel.launch.signals import STOP_SIGNALS, stop_requests
from nemo_aligner.parallel.mesh import World
from nemo_aligner.runs.folder import check_folder, claim_folder, named_folder, new_folder, newest_state
from nemo_aligner.runs.outputs import files_named_in
from nemo_aligner.training.algorithm import Algorithm, Given
from nemo_aligner.training.export import archive_name, check_export
from nemo_aligner.training.loop import Loop
from nemo_aligner.training.result import Result, stopped_early
from nemo_aligner.training.settings import RunSettings
from nemo_aligner.training.stop import Stop


def settings_for_folder(settings: RunSettings, overrides: Sequence[Override]) -> RunSettings:
    """Check the run's folder without changing it, and return the settings to use.

    When the folder holds a run, unset keys keep the defaults that the run began with.
    """
    manager, schema = settings.exp_manager, type(settings)
    if folder := named_folder(manager, settings.section):
        check_folder(folder, settings.section, files_named_in(settings), archive_name(settings))
    state = newest_state(folder, manager.resume_from_checkpoint)
    if state is None or state.algorithm != settings.section:
        return settings
    now, unset = dict(leaves(settings.model_dump(mode="json"))), defaulted_keys(schema, overrides)
    then = [literal(key, value) for key, value in state.defaults.items() if key in unset and now.get(key) != value]
    # Keep the current `peft_scheme`. Otherwise a restored peft default would look user-set, and would turn LoRA on.
    schemes = [literal(key, value) for key, value in now.items() if key.endswith(".peft_scheme")]
    return load_settings(schema, [*schemes, *then, *overrides], quiet=True) if then else settings


def fit(
    kind: type[Algorithm[Any, Any]], settings: RunSettings, overrides: Sequence[Override], given: Given, world: World
) -> Result:
    """Build the algorithm, claim its folder and run the loop. Collective."""
    with stop_requests(STOP_SIGNALS) as received:
        world.signals, stop = received, Stop(world.group, settings.exp_manager.time_limit(), received)
        if world.group.size > 1:  # the collective's own pickling could not send a settings class from a notebook's cell
            packed = world.group.first_does(lambda: pack_by_name(settings_for_folder(settings, overrides)))
            settings = pickle.loads(packed)
        else:
            settings = settings_for_folder(settings, overrides)
        try:
            algorithm = kind.variant(settings)(settings, world, given)
        except Signalled as name:
            folder = named_folder(settings.exp_manager, settings.section) or new_folder(settings.section)
            state = world.group.first_does(lambda: newest_state(folder, None))
            return stopped_early(folder, state.step if state else 0, {}, str(name))
        check_export(algorithm)
        claim = claim_folder(settings.exp_manager, settings.section, world.group, archive_name(settings))
        with algorithm.cleanup, claim as claimed:
            return Loop(algorithm, claimed, stop).run()
