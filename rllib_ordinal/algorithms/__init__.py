"""The RLlib side: configs, algorithms, policies, learner and env runner."""
