"""Fails when Ray moves a private name that we use, or when one is used outside compat.py."""

import ast
import importlib
import inspect
import sys
from functools import cache
from pathlib import Path

import pytest
from ray._private import ray_constants
from ray._private.node import Node
from ray.rllib.algorithms import algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.train._internal.storage import StorageContext
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.registry import _Registry
from ray.tune.trainable import Trainable

from rllib_ordinal.algorithms import compat

PACKAGE = Path(compat.__file__).parents[1]
# Each class, and the private members that compat.py reads, sets, calls or overrides.
MEMBERS = {
    algorithm.Algorithm: """_set_up_metrics _create_local_replay_buffer_if_necessary _env_id
        _get_env_id_and_creator _make_on_env_runners_recreated_callbacks _check_component""",
    AlgorithmConfig: """_validate_callbacks_settings _env_to_module_connector
        _module_to_env_connector""",
    Trainable: "_storage _trial_info _last_result _iteration _time_total",
    TorchLearner: "_make_modules_ddp_if_necessary",
    Learner: "_check_component",
    EnvRunnerGroup: """_remote_config _local_config _worker_manager _local_env_runner
        _ignore_ray_errors_on_env_runners _num_env_runners_dropped_lifetime""",
    SingleAgentEnvRunner: "_seed _needs_initial_reset _callbacks",
    StorageContext: "_check_validation_file current_checkpoint_index _update_checkpoint_index",
    Trial: "_restore_checkpoint_result",
    TuneController: "_resumed",
    Node: "start_api_server start_monitor",
    _Registry: "_registered",
}
# RLlib documents these as the methods that an RLModule implements.
FOR_SUBCLASSES = {"_forward", "_forward_exploration"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def members(source):
    """The attributes that the code uses, and the methods that it defines."""
    nodes = list(ast.walk(ast.parse(source)))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    for cls in (node for node in nodes if isinstance(node, ast.ClassDef)):
        names |= {node.name for node in cls.body if isinstance(node, ast.FunctionDef)}
    return names


def private_members(source):
    return set(filter(is_private, members(source)))


@cache
def members_in(module):
    return members(inspect.getsource(sys.modules[module]))


@pytest.mark.parametrize("owner", MEMBERS)
def test_ray_still_has_the_member(owner):
    """An override that Ray no longer calls, or a field that it no longer reads, fails silently."""
    assert not set(MEMBERS[owner].split()) - members_in(owner.__module__)


def test_every_member_in_compat_is_listed_here():
    assert private_members(inspect.getsource(compat)) <= set(" ".join(MEMBERS.values()).split())


def test_a_configs_private_keys():
    keys = {*compat.STORED_AS.values(), *compat.CONFIG_OBJECTS}
    assert keys | {compat.MODULE_SPEC, compat.LEARNER_CONNECTOR} <= vars(AlgorithmConfig()).keys()
    given = {compat.MODEL_CONFIG: {"fcnet_hiddens": [7]}}
    assert AlgorithmConfig().update_from_dict(given).model_config["fcnet_hiddens"] == [7]


def test_what_the_patches_rely_on():
    setup = inspect.getsource(algorithm.Algorithm.setup)
    assert "= EnvRunnerGroup(" in setup and algorithm.EnvRunnerGroup is EnvRunnerGroup
    steps = ["build_learner_group(", "_set_up_metrics()", '"on_algorithm_init"']
    assert sorted(steps, key=setup.rindex) == steps
    assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert "resume_config" in inspect.signature(TuneController.resume).parameters
    assert isinstance(TuneController.resumed, property)
    assert not compat.in_restored_search()
    assert compat.machine_resources(3, 0)["CPU"] == 3


def test_no_other_file_uses_a_private_name():
    for path in sorted({*PACKAGE.glob("algorithms/*.py"), *PACKAGE.glob("cli/**/*.py")}):
        if path == Path(compat.__file__):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = f"{getattr(node, 'module', None) or alias.name}.{alias.name}".split(".")
                    assert parts[0] != "ray" or not any(map(is_private, parts)), (path, parts)
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        classes = vars(importlib.import_module(name)).values()
        for cls in (each for each in classes if inspect.isclass(each) and each.__module__ == name):
            bases = [base.__module__ for base in cls.__mro__ if base.__module__.startswith("ray.")]
            ours = private_members(inspect.getsource(cls)) - FOR_SUBCLASSES if bases else set()
            assert not [ours & members_in(base) for base in bases if ours & members_in(base)], cls
