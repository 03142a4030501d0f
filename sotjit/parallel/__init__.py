"""Sharding plans and pipelines: one traced function across the ranks of `paddle.distributed`."""

from sotjit.parallel.capture import PlanError
from sotjit.parallel.pipelining import pipeline
from sotjit.parallel.planning import Plan
from sotjit.parallel.ranks import RankError
from sotjit.parallel.sharding import gather, parallelize, plan

__all__ = ["Plan", "PlanError", "RankError", "gather", "parallelize", "pipeline", "plan"]
