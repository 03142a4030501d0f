"""Functions that CPython writes in C, written again in Python for the interpreter to trace.

They never run for real: a break inside one happens at its call, and CPython calls the original.
So where they meet bad input, any error will do.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sotjit.semantics.python.iteration import disguised
from sotjit.semantics.tracer import polyfill

Items = Iterable[Any]
Function = Callable[..., Any]


@polyfill(any)
def any_(items: Items, /) -> bool:
    for item in items:
        if item:
            return True
    return False


@polyfill(all)
def all_(items: Items, /) -> bool:
    for item in items:
        if not item:
            return False
    return True


@polyfill(map)
def map_(function: Function, first: Items, /, *rest: Items) -> Any:
    return disguised(map, (function(*args) for args in zip(first, *rest)))


@polyfill(filter)
def filter_(test: Function | None, items: Items, /) -> Any:
    return disguised(filter, (item for item in items if (item if test is None else test(item))))


@polyfill(math.prod)
def prod(items: Items, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


@polyfill(functools.reduce)
def reduce(function: Function, items: Items, /, *initial: Any) -> Any:
    rest = iter(items)
    for total in initial or rest:
        for item in rest:
            total = function(total, item)
        return total
    raise TypeError


@polyfill(functools.partial.__call__)
def call_partial(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self.func(*self.args, *args, **{**self.keywords, **kwargs})


@polyfill(staticmethod.__call__)
def call_static(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self.__func__(*args, **kwargs)


@polyfill(operator.call)
def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@polyfill(vars(dict)["fromkeys"])
def from_keys(cls: Any, keys: Items, value: Any = None, /) -> Any:
    result = cls()
    for key in keys:
        result[key] = value
    return result


@polyfill(vars(collections)["_count_elements"])
def count_elements(counts: Any, items: Items, /) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


@polyfill(operator.itemgetter)
def item_getter(key: Any, /, *more: Any) -> Any:
    def get(owner: Any) -> Any:
        return tuple([owner[k] for k in (key, *more)]) if more else owner[key]

    return disguised(operator.itemgetter, get)


@polyfill(operator.attrgetter)
def attribute_getter(path: str, /, *more: str) -> Any:
    def get(owner: Any) -> Any:
        found = [reduce(getattr, each.split("."), owner) for each in (path, *more)]
        return tuple(found) if more else found[0]

    return disguised(operator.attrgetter, get)


@polyfill(itertools.chain)
def chain(*parts: Items) -> Any:
    return chain_from(itertools.chain, parts)


@polyfill(vars(itertools.chain)["from_iterable"])
def chain_from(cls: type, parts: Iterable[Items], /) -> Any:
    return disguised(cls, (item for part in parts for item in part))


def iterator(cls: type) -> Callable[[Function], Function]:
    """Register a generator function as the polyfill of an iterator class."""

    def register(generate: Function) -> Function:
        polyfill(cls)(lambda *args, **kwargs: disguised(cls, generate(*args, **kwargs)))
        return generate

    return register


@iterator(itertools.count)
def count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


@iterator(itertools.repeat)
def repeat(item: Any, times: int | None = None) -> Iterator[Any]:
    for _ in count() if times is None else range(times):
        yield item


@iterator(itertools.cycle)
def cycle(items: Items, /) -> Iterator[Any]:
    seen = []
    for item in items:
        seen.append(item)
        yield item
    while seen:
        yield from seen


@iterator(itertools.starmap)
def starmap(function: Function, items: Items, /) -> Iterator[Any]:
    for args in items:
        yield function(*args)


@iterator(itertools.islice)
def islice(items: Items, /, *bounds: int | None) -> Iterator[Any]:
    wanted = slice(*bounds)
    start, step = wanted.start or 0, wanted.step or 1
    if min(start, wanted.stop or 0, step) < 0 or wanted.step == 0:
        raise ValueError
    for at, item in zip(count() if wanted.stop is None else range(max(wanted.stop, start)), items):
        if at >= start and (at - start) % step == 0:
            yield item


@iterator(itertools.accumulate)
def accumulate(items: Items, func: Function | None = None, *, initial: Any = None) -> Iterator[Any]:
    rest = iter(items)
    for total in rest if initial is None else [initial]:
        yield total
        for item in rest:
            total = total + item if func is None else func(total, item)
            yield total


@iterator(itertools.pairwise)
def pairwise(items: Items, /) -> Iterator[Any]:
    rest = iter(items)
    for previous in rest:
        for item in rest:
            yield previous, item
            previous = item


@iterator(itertools.takewhile)
def take_while(test: Function, items: Items, /) -> Iterator[Any]:
    for item in items:
        if not test(item):
            return
        yield item


@iterator(itertools.dropwhile)
def drop_while(test: Function, items: Items, /) -> Iterator[Any]:
    rest = iter(items)
    for item in rest:
        if not test(item):
            yield item
            yield from rest


@iterator(itertools.compress)
def compress(items: Items, selectors: Items, /) -> Iterator[Any]:
    for item, selected in zip(items, selectors):
        if selected:
            yield item


@polyfill(itertools.permutations)
def permutations(items: Items, r: int | None = None) -> Any:
    pool = tuple(items)
    if r is not None and r < 0:
        raise ValueError
    rows = product(range(len(pool)), repeat=len(pool) if r is None else r)
    picks = (tuple([pool[at] for at in row]) for row in rows if len(set(row)) == len(row))
    return disguised(itertools.permutations, picks)


@iterator(itertools.zip_longest)
def zip_longest(*parts: Items, fillvalue: Any = None) -> Iterator[Any]:
    running: list[Any] = [iter(part) for part in parts]
    while True:
        row = [fillvalue] * len(running)
        for at, part in enumerate(running):
            for item in () if part is None else part:
                row[at] = item
                break
            else:
                running[at] = None
        if all([part is None for part in running]):
            return
        yield tuple(row)


@polyfill(itertools.product)
def product(*parts: Items, repeat: int = 1) -> Any:
    rows: list[tuple[Any, ...]] = [()]
    for pool in [tuple(part) for part in parts] * repeat:
        rows = [(*row, item) for row in rows for item in pool]
    return disguised(itertools.product, (row for row in rows))


@polyfill(itertools.combinations)
def combinations(items: Items, r: int) -> Any:
    if r < 0:
        raise ValueError
    pool = tuple(items)
    rows: list[tuple[int, ...]] = [()]
    for _ in range(r):
        rows = [(*row, at) for row in rows for at in range(row[-1] + 1 if row else 0, len(pool))]
    return disguised(itertools.combinations, (tuple([pool[at] for at in row]) for row in rows))
