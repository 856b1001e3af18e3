"""Run any one actor against scripted peers. See docs/testing.md."""

from bulkhead.testing.configs import make_config
from bulkhead.testing.stage import Peer, Stage, run_actor

__all__ = ["Peer", "Stage", "make_config", "run_actor"]
