"""Works without tensors: many small calls, a generator, and loops in a function and the module."""

import sys

SHARE = float(sys.argv[1])  # The argument is a share of the full run.


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


class Point:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)


def walk(count):
    for number in range(count):
        yield Point(number % 3, number % 5)


def collatz_steps(limit):
    steps = 0
    for n in range(1, limit):
        while n != 1:
            n = 3 * n + 1 if n % 2 else n // 2
            steps += 1
    return steps


calls = sum(fibonacci(22) for _ in range(int(500 * SHARE)))
end = sum(walk(int(2_000_000 * SHARE)), Point(0, 0))
steps = collatz_steps(int(150_000 * SHARE))
counts = {}
for number in range(int(5_000_000 * SHARE)):
    key = number * number % 1009
    counts[key] = counts.get(key, 0) + 1
print([calls, end.x, end.y, steps, len(counts)])
