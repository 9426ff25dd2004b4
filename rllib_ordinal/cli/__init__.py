"""The rllib command and its experiment files."""
