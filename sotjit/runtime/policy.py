"""Compile policies: what a way of turning the JIT on decides about the code that it compiles.

A policy is passed to `Translated`, and holds for the call's site. That asks it only on a cache
miss, so it costs a warm call nothing.
"""

from __future__ import annotations

from typing import Any, TypeAlias

State: TypeAlias = list[Any]  # For a call, [function, args, kwargs].
DynamicAxes: TypeAlias = dict[int, tuple[int, ...]]  # By the `id` of a tensor.


class Policy:
    """The decorator's policy, and the base of all others: translate at every cache miss."""

    skips_frames_without_tensors = False

    def should_translate(self, state: State) -> bool:
        """Whether to translate a call that has missed the cache. If not, CPython runs it."""
        return True

    def dynamic_axes(self, state: State) -> DynamicAxes:
        """The axes of a call's tensors whose sizes are symbolic from the first translation on."""
        return {}


class _FoundByHook(Policy):
    """The policy for an undecorated function that CPython calls during a graph break."""

    skips_frames_without_tensors = True


DECORATED, FOUND_BY_HOOK = Policy(), _FoundByHook()
