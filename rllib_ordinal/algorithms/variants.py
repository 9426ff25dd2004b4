"""The four algorithms: two criteria, each with two models."""

from ray import tune

from rllib_ordinal.algorithms.algorithm import BaseAlgorithm
from rllib_ordinal.algorithms.config import BaseConfig


class OrdinalDQNConfig(BaseConfig):
    algorithm = "OrdinalDQN"


class OrdinalDQN(BaseAlgorithm):
    """Ordinal DQN (Zap, Joppen and Fürnkranz): networks, and the best action by superiority."""

    config_class = OrdinalDQNConfig


class OrdinalQLearningConfig(BaseConfig):
    algorithm = "OrdinalQLearning"


class OrdinalQLearning(BaseAlgorithm):
    """Ordinal Q-learning and SARSA (Zap, Joppen and Fürnkranz), on a table."""

    config_class = OrdinalQLearningConfig


class QQLearningConfig(BaseConfig):
    algorithm = "QQLearning"


class QQLearning(BaseAlgorithm):
    """QQ-learning (Gilbert and Weng): the best quantile of the outcome, on a table."""

    config_class = QQLearningConfig


class DeepQQLearningConfig(BaseConfig):
    algorithm = "DeepQQLearning"


class DeepQQLearning(BaseAlgorithm):
    """QQ-learning with networks."""

    config_class = DeepQQLearningConfig


ALGORITHMS: dict[str, type[BaseAlgorithm]] = {
    cls.__name__: cls for cls in (OrdinalDQN, OrdinalQLearning, QQLearning, DeepQQLearning)
}


def register() -> None:
    """Makes the algorithms known to Tune by name. Call it again after each `ray.init`."""
    for name, cls in ALGORITHMS.items():
        tune.register_trainable(name, cls)
