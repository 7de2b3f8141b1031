"""Prove a step in one process before scaling it out."""

from ddpfn.testing.equivalence import assert_equivalent
from ddpfn.testing.purity import assert_pure
from ddpfn.testing.simulation import Collective, Simulation, simulate

__all__ = ["Collective", "Simulation", "assert_equivalent", "assert_pure", "simulate"]
