"""Carries the values behind `${NAME}` to a job's workers, in Ray's memory and in no file."""

from collections.abc import Mapping
from typing import Any

from rllib_ordinal import credentials
from rllib_ordinal.algorithms import compat


def offer(settings: Mapping[str, Any]) -> None:
    for reference, value in credentials.known(settings).items():
        compat.share(reference, value)


def receive(settings: Mapping[str, Any]) -> None:
    for reference in credentials.references(settings):
        if (value := compat.shared(reference)) is not None:
            credentials.received[reference] = value
