"""Checkpoints that are either whole and verified, or not used."""

from fnpar.training.checkpoints.checkpointer import Checkpointer

__all__ = ["Checkpointer"]
