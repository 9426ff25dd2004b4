"""Reruns the experiments of Zap, Joppen and Fürnkranz (2019). See docs/paper.md."""
