"""Memoisation of traced calls: a call that repeats is replayed from a summary, not interpreted.

A model's blocks run the same Python on different objects:

    for block in self.blocks:       # 24 blocks of one class
        x = block(x)

    call 1        is interpreted, and its call key is noted                    call_keys.py
    call 2        has the same key, so it is interpreted and summarised        summary_builder.py
                      reads:   block.training is False; block.weight is float32[8, 8]
                      ops:     y = matmul(x, block.weight)
                      result:  y
    calls 3-24    repeat the reads on their own block, then append the ops     summaries.py

Repeating the reads gives each block its own guards, so the graph and guards are as valid as those
from interpreting every call. If a read gives another result, the call is interpreted after all.
Summaries last for one trace (summary_cache.py), and a call with side effects gets none. A library's
mode that the call sets and restores, as `auto_cast` does, is no side effect (values/journal.py).
"""
