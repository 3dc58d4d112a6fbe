"""Running jobs on a haloband service."""

from haloband.client.client import Client
from haloband.client.job import RemoteJob

__all__ = ["Client", "RemoteJob"]
