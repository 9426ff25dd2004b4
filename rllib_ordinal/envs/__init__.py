"""Wrappers, and example environments. Importing this registers the examples with Gymnasium."""

import gymnasium as gym

gym.register("Millionaire-v0", f"{__name__}.millionaire:Millionaire")
gym.register("Inventory-v0", f"{__name__}.inventory:Inventory", max_episode_steps=5)
gym.register("Insurer-v0", f"{__name__}.insurer:Insurer", max_episode_steps=12)
