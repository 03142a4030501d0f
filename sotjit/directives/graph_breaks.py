"""The reasons for graph breaks, each with a hint for the user, and the limits on tracing."""

from __future__ import annotations

import enum
import linecache
from dataclasses import dataclass
from typing import NamedTuple

MAX_FRAGMENTS = 64  # Translations of one site.
MAX_SPECIALISATIONS = 2  # Values that one line is specialised for before it breaks instead.
MAX_TRANSIENT = 4  # One-off breaks per site, like a first import, that run without compiling.
MAX_INLINE_DEPTH = 200  # Frames on the interpreter's stack.
MAX_RESUME_DEPTH = 64  # Frames that one break suspends; deeper calls go through the hook.
MAX_IDLE_INSTRUCTIONS = 200_000  # Instructions in a row with no tensor op.
MAX_INSTRUCTIONS = 20_000_000  # Instructions in one translation.
MAX_LOOKAHEAD = 256  # Items that one fragment takes from an iterator made outside it.
MAX_ARRAYS = 32  # NumPy arrays that enter or leave one graph.
SPLIT_NODES = 5_000  # Past this many nodes, a graph ends where a loop repeats.
MODEL_LAYERS = 100  # A model this large is compiled apart from a loop that has breaks.
MAX_NODES = 20_000  # Past this many, it ends at once.
DRIVER_NODES = 600  # Past this, an inference loop outside Layers may no longer be unrolled.
MAX_HELD_BYTES = 2**26  # Of dropped tensors that a graph may keep alive.


class Resumption(enum.Enum):
    """What runs between a fragment that ends in a graph break and the next fragment."""

    INSTRUCTION = "CPython runs one instruction"
    REST = "CPython runs the rest of the frame"
    RAISE = "CPython raises the exception at the end of the state, in the innermost frame"
    DIRECT = "nothing, as the fragment has left the answer on the stack"
    FORK = "a jump on the bool that the fragment has left on the stack"


@dataclass(frozen=True)
class Reason:
    """A kind of graph break: its message, its hint, and how the runtime treats it.

    `text` may have a `{}` for the function or value concerned.
    """

    text: str
    hint: str
    hooked: bool = True  # Translate the frames that CPython calls at the break.
    falls_back: bool = False  # CPython runs the rest of the frame, not just one instruction.
    is_transient: bool = False  # The next call will probably not meet it.
    needs_edit: bool = True  # To follow the hint, one must be able to change the line.
    is_forced: bool = False  # It depends on more than the code, so `full_graph` allows it.
    is_cut: bool = False  # CPython runs nothing there: the next fragment starts at once.
    is_silent: bool = False  # It splits no graph, and is not reported.


BRANCH = Reason(
    "a branch depends on a tensor's value",
    "Compute both sides and pick with paddle.where, or move the test out of the function.",
    hooked=False,
)
TENSOR_VALUE = Reason(
    "{} needs a tensor's value in Python",
    "Keep the value as a tensor, and return it to read it outside the function.",
    hooked=False,
)
NUMBER_USED = Reason(
    TENSOR_VALUE.text,
    "Keep it a tensor where a branch, an index or an op uses it. Logging it needs no break.",
    hooked=False,
)
NUMBER_OVERWRITTEN = Reason(
    TENSOR_VALUE.text,
    "The tensor is written later, so it cannot be read after the graph. Read a clone of it.",
    hooked=False,
)
NUMBER_IN_LOOP = Reason(
    TENSOR_VALUE.text,
    "Nothing: with this break, a long or changing loop is compiled once and not unrolled.",
    hooked=False,
    needs_edit=False,
)
# The breaks that a fragment may resolve itself, by reading one number.
SCALAR_READS = BRANCH, TENSOR_VALUE, NUMBER_USED, NUMBER_OVERWRITTEN, NUMBER_IN_LOOP
DATA_SIZE = Reason(
    "Python needs a size that depends on a tensor's data",
    "Keep the shape fixed, for example by masking with paddle.where instead of selecting.",
)
CHANGING_SIZE = Reason(
    "Python needs a size that depends on data, and that is too often empty or takes another branch",
    "Keep the shape fixed, for example by masking with paddle.where instead of selecting.",
    is_forced=True,
)
AUTOGRAD = Reason(
    "{} works on Paddle's autograd state",
    "Do this outside the function. Plain calls of backward and of an optimizer need no break.",
)
OUTSIDE_HISTORY = Reason(
    "{} reaches history from before this graph",
    "Remove any earlier break, and detach the inputs that need no gradient.",
)
HOOKED_LEAF = Reason(
    "{} reaches a leaf with a gradient hook, which Paddle must call",
    "Read or change `.grad` after the backward pass instead, or remove the hook.",
)
WHOLE_SLICE = Reason(
    "a slice of a whole tensor is that tensor to autograd, under a second name",
    "Use the tensor itself, or `clone()` the slice if it is meant to be another.",
)
STRIDED_VIEW = Reason(
    "view() merges axes of a slice or a transpose, which Paddle may refuse",
    "Use reshape(), or call contiguous() first.",
)
SPARSE_GRADIENT = Reason(
    "{} gives a sparse gradient, which is used in a way that only Paddle handles",
    "Leave it to clipping and SGD, Momentum, Adagrad, RMSProp or Adam, or pass sparse=False.",
)
CUSTOM_GRADIENT = Reason(
    "the backward pass of this PyLayer is not in the same graph",
    "Decorate the whole step, with its call of backward.",
    needs_edit=False,
)
FIRST_IMPORT = Reason(
    "{} is imported for the first time",
    "Nothing, if the import works: later calls need no break.",
    hooked=False,
    is_transient=True,
    needs_edit=False,
)
FIRST_STEP = Reason(
    "the optimizer creates its state",
    "Nothing: later steps need no break.",
    hooked=False,
    is_transient=True,
    needs_edit=False,
)
LINE_SEARCH = Reason(
    "L-BFGS decides from the loss how often to call its closure",
    "Nothing: the closure is compiled on its own, and so is the optimizer's arithmetic.",
    needs_edit=False,
)
CACHE_MISS = Reason(
    "a function with lru_cache has no result for these arguments yet",
    "Nothing, if it keeps the result: later calls need no break.",
    hooked=False,
    is_transient=True,
)
PRINT = Reason(
    "print has an effect outside the program",
    "Return what you want to see, and print it outside the function.",
    hooked=False,
)
NUMPY = Reason(
    "NumPy's {} works on data that is not constant",
    "Use the Paddle function of the same name, or convert the data outside the function.",
)
TO_TENSOR = Reason(
    "paddle.to_tensor gets data that is neither constant nor a plain array",
    "Convert the data outside the function, and pass the tensor in.",
    hooked=False,
)
CALL = Reason("{} cannot be traced", "Move the call out of the function, or use Paddle's ops.")
UNSUPPORTED = Reason("{} is not traced", "Move it out of the function if the break is costly.")
REQUESTED = Reason("{} asks for a break", "Remove the marker to capture this code.")
DISABLED = Reason(
    "{} is marked to run in CPython", "Remove the marker to capture this code.", hooked=False
)
RAISES = Reason(
    "{} is raised here",
    "Nothing, if the error is meant: CPython raises it as usual.",
    needs_edit=False,
)
GENERATOR = Reason(
    "a generator made here outlives the graph",
    "Remove the later break, or use a list or a context manager class instead.",
)
IRREVERSIBLE = Reason(
    "{} may fail on its data, after a write to an input that cannot be undone",
    "Do in-place writes to large inputs after the ops that index by a tensor.",
)
KEEPS_CHANGING = Reason(
    "Python needs a value here that keeps changing between the turns of a loop",
    "Remove the loop's other breaks, or do this outside the function.",
)
GRAPH_SIZE = Reason(
    f"the graph has more than {SPLIT_NODES} nodes", "Decorate the loop's body, not the loop."
)
MANY_ARRAYS = Reason(
    f"more than {MAX_ARRAYS} arrays enter or leave the graph",
    "Decorate the loop's body, not the loop.",
    hooked=False,
)
DRIVEN_MODEL = Reason(
    "a model is compiled apart from the loop that drives it",
    "Nothing: the rest of the loop can then change without compiling the model again.",
    needs_edit=False,
)
LONG_LOOP = Reason(
    f"a loop that began before this graph goes on for more than {MAX_LOOKAHEAD} turns",
    "Decorate the loop's body, not the loop.",
)
SHARED_STATE = Reason(
    "Python state is read and changed in one go, and another thread may do the same",
    "Do this before the first tensor op or after the last.",
    hooked=False,
    is_forced=True,
    is_cut=True,
)
LATE_INTERRUPT = Reason(
    "an interrupt must reach an `except` clause, and the graph's writes cannot be taken back",
    "Put the ops that write a tensor or draw random numbers inside a plain `try` block.",
    is_forced=True,
    is_cut=True,
)
SHARED_ITERATOR = Reason(
    "another thread may take items from this iterator",
    "Take the item outside the function, and pass it in.",
    hooked=False,
    is_forced=True,
)
FINALIZER = Reason(
    "dropping this {} may run a finalizer",
    "Drop the object outside the function, or close it explicitly.",
    is_forced=True,
)
FREED_VARIABLE = Reason(
    "the last reference to a {} goes here, which may run a finalizer",
    "Keep the object until the function ends, or close it explicitly.",
    hooked=False,
    is_forced=True,
    is_cut=True,
)
HELD_MEMORY = Reason(
    "the large tensors that the code has dropped so far are freed here",
    "Nothing: one graph would hold them to its end. full_graph=True allows that.",
    hooked=False,
    needs_edit=False,
    is_cut=True,
)
REDUCER = Reason(
    "DataParallel averages the gradients over the ranks here",
    "Nothing: the backward pass is in the graph before, and the update in the one after.",
    hooked=False,
    needs_edit=False,
    is_cut=True,
)
REGION_END = Reason("the region ends here", "", is_forced=True, is_cut=True, is_silent=True)
DRIVER_LOOP = Reason(
    "this loop is compiled turn by turn",
    "Nothing: its body is compiled on its own.",
    needs_edit=False,
    is_silent=True,
)
CAUGHT_INTERRUPT = Reason(
    "an interrupt must reach an `except` clause in this call",
    "Nothing: the statements in the `try` block are compiled on their own.",
    needs_edit=False,
    is_silent=True,
)
INLINE_DEPTH = Reason(f"calls nest more than {MAX_INLINE_DEPTH} deep", "Use a loop.")

FALLBACK = Reason("{} asks for CPython", "Remove the call to capture this code.", falls_back=True)
SAVED_HOOKS = Reason(
    "this op needs gradients while saved_tensors_hooks are in force",
    "Call the function outside the hooks. For recompute, pass use_reentrant=True.",
    falls_back=True,
    needs_edit=False,
)
NAN_CHECKS = Reason(
    "FLAGS_check_nan_inf has Paddle look at the result of each op",
    "Turn the flag off once you have found the fault.",
    falls_back=True,
    needs_edit=False,
)
TOO_LONG = Reason(
    "too many instructions would be unrolled",
    "Move the Python loop out of the function, or into one marked with sotjit.disable.",
    falls_back=True,
)


class Break(Exception):
    """Raised when tracing cannot go on.

    The trace is then repeated, and stops at `origin`, which defaults to the instruction that
    raised.
    """

    def __init__(self, reason: Reason, subject: object = "", origin: Origin | None = None) -> None:
        super().__init__(reason.text.format(subject))
        self.reason, self.origin = reason, origin


class Origin(NamedTuple):
    """A point at which a trace can stop, and the user's source line there.

    `instruction_count` is the number of instructions started so far, so 0 is the call itself.
    """

    instruction_count: int
    filename: str
    lineno: int
    depth: int = 0  # The stack depth of the frame at that line, from 1.


class SourceLine(NamedTuple):
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"


@dataclass(frozen=True)
class BreakInfo:
    """The report of one graph break or fallback: its reason, its source line and a hint."""

    reason: str
    filename: str
    lineno: int
    hint: str
    caller: SourceLine | None = None  # The user's line that leads here, if this is in a package.

    def __str__(self) -> str:
        called = f" (called from {self.caller})" if self.caller else ""
        return f"{self.filename}:{self.lineno}: {self.reason}{called}"


class GraphBreakError(RuntimeError):
    """The graph had to break where `full_graph=True` or a `psdb` check forbids it."""

    def __init__(self, info: BreakInfo) -> None:
        super().__init__(info)
        self.reason, self.hint = info.reason, info.hint
        self.filename, self.lineno, self.caller = info.filename, info.lineno, info.caller

    def __str__(self) -> str:
        source = linecache.getline(self.filename, self.lineno).strip()
        lines = [str(self.args[0]), source and f"    {source}", f"Hint: {self.hint}"]
        return "\n".join(filter(None, lines))
