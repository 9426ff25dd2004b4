"""The checkpoint folder. docs/checkpoints.md describes its format."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ray import cloudpickle

from rllib_ordinal.agent import stored
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Bundle, Damaged, Folder

INDEX = "rllib_checkpoint.json"
POLICY, BEST_POLICY = "policy", "best_policy"


def write(
    folder: Folder,
    constructor: Mapping[str, Any],
    state: Mapping[str, Any],
    segments: Mapping[tuple[int, int], Callable[[], Mapping[str, Any]]],
    policies: Mapping[str, Callable[..., None]],
    details: Mapping[str, Any],
    previous: Bundle | None,
) -> Bundle:
    """Writes a checkpoint, taking over the replay segments that `previous` already holds."""
    with Bundle(folder, INDEX) as bundle:
        keys = [f"replay-{start}-{stop}.npz" for start, stop in segments]
        for key, fetch in zip(keys, segments.values(), strict=True):
            if previous is None or not bundle.share(previous, key):
                bundle.add(key, stored.to_npz(fetch()))
        bundle.add("state.pkl", cloudpickle.dumps(state))
        for name, save in policies.items():
            save(folder / name, within=bundle)
        # `Algorithm.from_checkpoint` looks for these two names.
        bundle.add_named("class_and_ctor_args.pkl", cloudpickle.dumps(constructor))
        bundle.add_named("algorithm_state.pkl", cloudpickle.dumps({"see": INDEX}))
        rllib = {"type": "Algorithm", "checkpoint_version": "2.1"}
        own = {"saved_at": time.time(), "replay": keys, "policies": list(policies)}
        bundle.commit({**rllib, **details, **own})
    if BEST_POLICY not in policies:  # that of the checkpoint which this one replaced
        Bundle(folder / BEST_POLICY, stored.INDEX).remove()
    return bundle


def read(folder: Folder) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
    """The state and the replay segments. Damage shows here, before anything is restored."""
    bundle = Bundle(folder, INDEX).open()
    keys = bundle.index["replay"]
    for key in keys:
        bundle.read(key)
    state = cloudpickle.loads(bundle.read("state.pkl"))
    return state, (stored.from_npz(bundle.read(key)) for key in keys)


def open_checkpoint(folder: Folder) -> Bundle:
    """Checks that the checkpoint and its policies are all there."""
    bundle = Bundle(folder, INDEX).open()
    for name in bundle.index["policies"]:
        Bundle(folder / name, stored.INDEX).open()
    return bundle


def is_stock(folder: Folder) -> bool:
    """Whether it is a checkpoint of one of RLlib's own algorithms."""
    return bool((folder / "learner_group").children())


def description(folder: Folder) -> dict[str, Any]:
    """What the checkpoint was trained for. Reading it unpickles nothing."""
    if is_stock(folder):
        raise OrdinalError(f"{folder} is a checkpoint of one of RLlib's own algorithms.")
    return Bundle(open_checkpoint(folder).folder / POLICY, stored.INDEX).open().index


def numbered(trial: Folder) -> list[Folder]:
    """A trial's checkpoint folders, whatever their state, oldest first."""
    return [each for each in trial.children() if re.fullmatch(r"checkpoint_\d+", each.name)]


def complete_checkpoints(trial: Folder, to_resume: bool = False) -> list[Folder]:
    """A trial's checkpoints that can be opened, oldest first.

    The last one's policies match their checksums and, `to_resume`, so does all the rest of it.
    """
    complete: list[Folder] = []
    for folder in reversed(numbered(trial)):
        with suppress(Damaged):
            bundle = open_checkpoint(folder)
            if not complete:
                for name in bundle.index["policies"]:
                    Bundle(folder / name, stored.INDEX).verify()
                if to_resume:
                    bundle.verify()
            complete.insert(0, folder)
    return complete
