class Deferred:
    """Holds an object. If it dies deep in the C stack, it lets go only later.

    That is at the main thread's next instruction, or when the next one is made.
    """

    def __init__(self, held: object, /) -> None: ...
