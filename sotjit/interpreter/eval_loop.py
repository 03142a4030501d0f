"""The eval loop: interprets bytecode on symbolic values, over an explicit stack of frames.

Each instruction goes to its handler in `opcodes/`. Python calls are inlined by pushing a frame,
loops are unrolled unless their length is symbolic (`loops/`), and an exception unwinds to the
traced program's own handlers. What remains is a graph, guards and a journal:

    def f(x, scales, log):       guards:   len(scales) == 2, scales[0] == 2, scales[1] == 3, ...
        for s in scales:         graph:    a = x * 2; b = a * 3
            x = x * s            journal:  log.append(b)
        log.append(x)

A handler that cannot go on raises `Break`, perhaps halfway through an instruction or deep inside a
library. Nothing is undone. The loop counts instructions, and the break's `Origin` has the count at
the last point where CPython can take over. The caller traces again with that count as `stop`, and
gets the frames as they were just before it. For common breaks, `rewind` saves the second trace.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping
from types import GeneratorType
from typing import Any, NamedTuple

from sotjit import config
from sotjit.config import Options
from sotjit.cpython.decode import decode
from sotjit.directives import graph_breaks, markers
from sotjit.directives.graph_breaks import Break, Origin, Reason
from sotjit.graph.builder import GraphBuilder
from sotjit.guards.checks import Contains, Exists, HasType, Is
from sotjit.guards.dynamic_shapes import Shapes
from sotjit.guards.source_names import ARGS, KWARGS
from sotjit.guards.sources import Call, Item, Name
from sotjit.interpreter.driver_loops import DriverLoops, is_in_driver_loop
from sotjit.interpreter.frame import Frame
from sotjit.interpreter.loops.rolling import LoopRoller
from sotjit.interpreter.memo.summary_cache import SummaryCache
from sotjit.interpreter.regions import RegionLimits
from sotjit.interpreter.try_blocks import BlockExit, TryRegions, block_exit
from sotjit.semantics import calls
from sotjit.semantics.paddle.op_recorder import Recorder
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Constant, Lazy, Raised, Value
from sotjit.values.heap import Heap
from sotjit.values.invocations import Generator, Invocation
from sotjit.values.iterators import Iterator


class Leave(NamedTuple):
    """What a handler returns when its frame returns or yields `value`."""

    value: Value
    returned: bool


class Stopped(Exception):
    """Raised when the eval loop reaches the instruction count at which it was told to stop."""


_LARGE = 200  # Nodes.
# These breaks are raised before their instruction has changed anything, unless it has run nested
# instructions.
_CLEAN_BREAKS = (
    graph_breaks.BRANCH,
    graph_breaks.TENSOR_VALUE,
    graph_breaks.REQUESTED,
    graph_breaks.DISABLED,
    graph_breaks.GRAPH_SIZE,
    graph_breaks.DRIVEN_MODEL,
)
# These have no use for the frame hook themselves, but do not forbid it to the code around them.
_LOCAL_BREAKS = (
    graph_breaks.BRANCH,
    graph_breaks.TENSOR_VALUE,
    graph_breaks.NUMBER_USED,
    graph_breaks.NUMBER_OVERWRITTEN,
    graph_breaks.NUMBER_IN_LOOP,
    graph_breaks.PRINT,
    graph_breaks.TO_TENSOR,
    graph_breaks.MANY_ARRAYS,
)
_CLEAN_INSTRUCTIONS = frozenset({"CALL", "CALL_KW", "JUMP", "POP_JUMP_IF", "TO_BOOL"})
_DROPPING = frozenset({"STORE_FAST", "DELETE_FAST", "POP_TOP", "CALL", "CALL_KW"})
_PROLOGUE = frozenset({"MAKE_CELL", "COPY_FREE_VARS", "NOP"})


# A handler takes the interpreter, the frame and the instruction's argument. It returns None,
# an Invocation to enter, or Leave.
Handler = Callable[["Interpreter", Frame, Any], "Invocation | Leave | None"]


class Interpreter(Tracer):
    """The symbolic interpreter for one trace.

    `entry` is the origin of the site, and `stop` the instruction count at which to raise `Stopped`.
    With `memoises`, repeated calls are replayed from summaries.
    """

    recorder: Recorder
    follows_a_break = False
    region: RegionLimits | None = None  # Set if the outermost frame is one that CPython is running.
    splits = True  # A long graph ends where a loop repeats.
    _before: tuple[int, list[Any], int, tuple[int, ...]] = (0, [], 0, ())  # For `rewind`.

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        shapes: Shapes,
        observed: dict[int, Any],
        entry: Origin,
        stop: int | None,
        options: Options,
        memoises: bool = True,
    ) -> None:
        self.handlers, self.entry, self.stop, self.options = handlers, entry, stop, options
        checks = config.switch("SOTJIT_SELF_CHECK")
        builder = GraphBuilder(
            shapes, observed, allows_unknown_sizes=not options.full_graph, checks=checks
        )
        self.heap = Heap(shapes, builder, self, getattr(options.backend, "shape_of", None))
        self.heap.widens_weights = bool(options.weights)
        self.recorder = Recorder(self)
        self.summaries = SummaryCache(self, self.recorder) if memoises else None
        self.frames: list[Frame] = []
        self.loops = LoopRoller(self)
        self.drivers = DriverLoops(builder.nodes, shapes.profile)
        self.generators: list[Generator] = []
        self.instruction_count = 0
        self.block_exits: list[BlockExit] = []
        self.try_regions = TryRegions()
        self.outermost: Frame | None = None  # The outermost frame, once it has returned.
        self.idle_since = (0, 0)  # The counts of instructions and nodes when the graph last grew.
        source = Call(sys.exception, label=Name("the exception being handled"))
        self.handled = self.handled_at_entry = Lazy(self.heap, source, sys.exception())

    def close(self) -> None:
        """Free the finished trace by breaking its cycles, which is quicker than collecting them."""
        for part in (self.heap.builder, self.heap, self):
            vars(part).clear()

    def origin(self) -> Origin:
        break_frame = self.frames[-1].break_frame if self.frames else None
        for frame in reversed(self.frames):
            if not frame.is_in_library_file:
                break
        else:
            if break_frame is None:
                return self.entry
            frame = break_frame
        instruction_count, depth = (
            break_frame.instruction_count if break_frame else 0,
            self.frames.index(frame) + 1,
        )
        return Origin(instruction_count, frame.filename, frame.lineno, depth)

    def loop_site(self) -> Hashable | None:
        return self.loops.site()

    def needs_hook(self, reason: Reason) -> bool:
        """Whether the frame hook must be on while CPython runs the instruction that just broke.

        A break inside a call that cannot be suspended, such as a library's, gives CPython that
        whole call. Whatever the reason was, the call may go on to call the user's functions.
        """
        is_inside_call = bool(self.frames) and self.frames[-1].break_frame is not self.frames[-1]
        return reason.hooked or (is_inside_call and reason in _LOCAL_BREAKS)

    def user_frame(self) -> int | None:
        return (
            self.frames[-1].serial if self.frames and self.frames[-1].changes_user_state else None
        )

    def serials(self) -> list[int]:
        return [frame.serial for frame in self.frames]

    def held(self) -> set[int]:
        frames = self.frames or filter(None, [self.outermost])
        return {id(x.real) for f in frames for x in (f.function, *f.locals, *f.stack) if x}

    def enter(self, invocation: Invocation, resumable: bool) -> Frame:
        """Push and return a new frame for a call.

        Pass `resumable` only if the caller is waiting at a call instruction, so that a graph break
        can suspend both frames.
        """
        frame = Frame(invocation.function, decode(invocation.code), list(invocation.arguments))
        caller = self.frames[-1] if self.frames else None
        if resumable and (caller is None or caller.resumable):
            # Each chain of suspended frames is translated apart, so recursion must not grow one.
            recursive = not frame.is_library and any(
                f.listing is frame.listing for f in self.frames
            )
            frame.resumable = not recursive and len(self.frames) < graph_breaks.MAX_RESUME_DEPTH
        if not frame.is_library:
            _name_arguments(frame)
        self.push(frame)
        return frame

    def push(self, frame: Frame) -> None:
        if len(self.frames) >= graph_breaks.MAX_INLINE_DEPTH:
            raise Break(graph_breaks.INLINE_DEPTH)
        caller = self.frames[-1] if self.frames else None
        inherited = caller.break_frame if caller else None
        if frame.is_library:  # The call by which the user's code has entered the library decides.
            is_inner = caller and caller.is_library
            changes_user_state = not markers.changes_library_state(frame.listing.code)
            frame.changes_user_state = (
                caller.changes_user_state if caller and is_inner else changes_user_state
            )
        frame.break_frame = frame if frame.resumable and not frame.is_library else inherited
        self.frames.append(frame)

    def call(self, function: Value, /, *args: Value, **kwargs: Value) -> Value:
        result = calls.resolve(self, function, list(args), kwargs)
        return self.complete(result) if type(result) is Invocation else result

    def complete(self, invocation: Invocation) -> Value:
        return self._begin(invocation, resumable=False) or self.run(len(self.frames) - 1).value

    def _begin(self, invocation: Invocation, resumable: bool) -> Value | None:
        """Start a call: return its result if a summary matches, else push its frame."""
        found = self.summaries and not invocation.namespace and self.summaries.lookup(invocation)
        if isinstance(found, Value):
            return found
        frame = self.enter(invocation, resumable)
        frame.namespace, frame.summary_builder = invocation.namespace, found
        return None

    def _leave(self, result: Value | None) -> None:
        frame = self.frames.pop()
        self.outermost = None if self.frames else frame
        frame.break_frame = None  # With that cycle gone, its tensors are freed at once.
        if frame.summary_builder and self.summaries:
            self.summaries.finish(frame.summary_builder, result)

    def resume_generator(self, generator: Generator, sent: Value | Raised) -> tuple[Value, bool]:
        frame, outer = generator.frame, self.handled
        if frame is None:
            frame = generator.frame = self.enter(generator.invocation, resumable=False)
            self.generators.append(generator)
        else:
            self.push(frame)
            frame.push(None if isinstance(sent, Raised) else sent)
        self.handled = frame.keeps_handled or outer
        generator.running = generator.finished = True
        try:
            value, returned = self.run(
                len(self.frames) - 1, sent if isinstance(sent, Raised) else None
            )
        except Raised as raised:
            if generator.cls is not GeneratorType:  # The built-in iterator would live on.
                raise generator.escapes from None
            if raised is not sent and issubclass(raised.exception.cls, StopIteration):
                raise Break(graph_breaks.RAISES, "a generator's StopIteration") from None
            raise
        finally:
            frame.keeps_handled = None if self.handled is outer else self.handled
            self.handled, generator.running = outer, False
        generator.finished = returned
        return value, returned

    def run(self, base: int, thrown: Raised | None = None) -> Leave:
        """Interpret instructions until the frame at depth `base` returns or yields."""
        frames, handlers, stop = self.frames, self.handlers, self.stop
        checks, lifetimes = self.heap.guards.checks, self.heap.lifetimes
        if thrown:
            self._unwind(thrown, base)
        frame = frames[-1]
        while True:
            previous, frame.index, index = frame.index, frame.next, frame.next
            frame.next = index + 1
            self.instruction_count += 1
            instruction, block = frame.instructions[index], frame.instructions[previous].handler
            if not instruction.is_joined:
                frame.instruction_count = self.instruction_count
            if (
                block
                and block != instruction.handler
                and frame.resumable
                and frame.break_frame is frame
            ):
                self.block_exits += block_exit(frame, previous, len(self.recorder.nodes))
            if block != instruction.handler and not frame.is_library:
                self.try_regions.cross(frame, block, len(self.recorder.nodes), self.origin)
            if self.instruction_count == stop:
                raise Stopped
            if frame.break_frame is frame:
                if self.region:
                    self.region.step(self.instruction_count)
                if self.pending_cut and not instruction.is_joined:
                    raise Break(self.pending_cut)
                if instruction.op in _CLEAN_INSTRUCTIONS:
                    self._before = (
                        frame.instruction_count,
                        frame.stack.copy(),
                        len(checks),
                        self._effects(),
                    )
                if lifetimes.finalizable and instruction.op not in _PROLOGUE:
                    lifetimes.require_held(self.held(), self.heap.journal.now())
                if lifetimes.with_tensors and frame.instructions[previous].op in _DROPPING:
                    lifetimes.release_tensors(self.held(), self.heap.journal.now())
            try:
                answer = handlers[instruction.op](self, frame, instruction.arg)
            except Raised as raised:
                self._unwind(raised, base)
                frame = frames[-1]
                continue
            if answer is None:
                continue
            if isinstance(answer, Invocation):
                is_layer_call = markers.is_layer_call(answer.code)
                if is_layer_call and self._drives_a_model(frame, answer.arguments[0].real):
                    raise Break(graph_breaks.DRIVEN_MODEL)
                # Counted before the call starts, or a replay of its summary would count it twice.
                self.count_instruction()
                if result := self._begin(answer, resumable=True):
                    frame.stack.append(result)
                frame = frames[-1]
                continue
            self._leave(answer.value)
            if len(frames) == base:
                return answer
            frame = frames[-1]
            frame.stack.append(answer.value)

    def _effects(self) -> tuple[int, ...]:
        heap = self.heap
        return len(heap.builder.nodes), len(heap.journal), len(heap.changed), len(heap.inputs)

    def rewind(self, stop: int, reason: Reason) -> bool:
        """Undo the instruction that broke the graph, to save tracing again up to `stop`.

        It returns False, and changes nothing, if the instruction has had any effect beyond its
        frame's stack and simple guards.
        """
        if reason is graph_breaks.REGION_END:  # It is raised between two instructions.
            return stop == self.instruction_count
        instruction_count, stack, guards, effects = self._before
        frame = self.frames[-1] if self.frames else None
        if not (
            frame
            and frame.instruction_count == instruction_count == stop
            and reason in _CLEAN_BREAKS
        ):
            return False
        ran_further = self.instruction_count > instruction_count + (
            reason is graph_breaks.GRAPH_SIZE and frame.next <= frame.index
        )
        iterates = any(isinstance(x, Iterator | Generator) for x in stack[len(frame.stack) :])
        added = self.heap.guards.checks[guards:]
        specialises = not all(type(x) in (HasType, Is, Exists, Contains) for x in added)
        if ran_further or iterates or specialises or effects != self._effects():
            return False
        frame.stack, frame.next, self.heap.transcript = stack, frame.index + 1, None
        return True

    def _drives_a_model(self, frame: Frame, layer: object) -> bool:
        """Whether this call of a Layer is to be compiled apart from the loop that makes it."""
        if not is_in_driver_loop(self.frames):
            return False
        if self.follows_a_break and markers.is_large_model(layer):
            return not self.recorder.grad_enabled
        forbidden = (markers.forbids(each.listing.code, False) for each in self.frames)
        if self.options.full_graph or self.region or any(forbidden):
            return False
        if self.drivers.is_known_to_grow(frame):
            return not self.recorder.grad_enabled
        if self.splits:
            self.drivers.note_call(frame, layer)
        return False

    def _unwind(self, raised: Raised, base: int) -> None:
        exception = raised.exception
        while len(self.frames) > base:
            frame = self.frames[-1]
            if handler := frame.instructions[frame.index].handler:
                del frame.stack[handler.depth :]
                frame.stack += [Constant(0)] * handler.pushes_offset + [exception]
                frame.next = handler.target
                return
            if exception.source:  # Only CPython can add to a real traceback.
                raise Break(graph_breaks.RAISES, exception.cls.__name__)
            self._leave(None)
        raise raised

    def count_instruction(self) -> None:
        self.instruction_count += 1
        since, nodes = self.idle_since
        if len(self.recorder.nodes) != nodes:
            self.idle_since = self.instruction_count, len(self.recorder.nodes)
            if nodes < _LARGE <= len(self.recorder.nodes):
                self._consider_dynamic_shapes()
        elif (
            self.instruction_count - since > graph_breaks.MAX_IDLE_INSTRUCTIONS
            or self.instruction_count > graph_breaks.MAX_INSTRUCTIONS
        ):
            loops = (f.loop for f in self.frames if f.loop and f.loop.instruction_count >= since)
            raise Break(graph_breaks.TOO_LONG, origin=next(loops, None))

    def _consider_dynamic_shapes(self) -> None:
        """Restart with symbolic sizes if the graph needs no gradients and fixes an input size.

        The graph has turned out large, so a second translation for other sizes would be costly.
        Training is exempt, as it mostly keeps its sizes and gains more from fixed ones.
        """
        shapes, results = self.heap.shapes, (x for n in self.recorder.nodes for x in n.outputs if x)
        if (
            shapes.may_go_dynamic
            and shapes.has_static_input
            and all(x.meta.stop_gradient for x in results)
        ):
            raise shapes.with_all_dynamic()

    def note_backward_jump(self, frame: Frame) -> None:
        """Count a loop iteration, and break the graph here if it has grown too large."""
        self.count_instruction()
        if self.region and not frame.is_library:
            self.region.note_turn(self.frames)
        if frame.break_frame is frame:
            if self.splits and len(self.recorder.nodes) > graph_breaks.SPLIT_NODES:
                raise Break(graph_breaks.GRAPH_SIZE)
            if frame.loop is None or frame.loop.instruction_count < self.idle_since[0]:
                frame.loop = self.origin()

    def super_arguments(self) -> tuple[Value, Value]:
        frame = self.frames[-1]
        code, names = frame.listing.code, frame.listing.slot_names
        if "__class__" not in code.co_freevars or not code.co_argcount or frame.locals[0] is None:
            raise self.error(RuntimeError)
        owner = frame.locals[0].force()
        if names[0] in code.co_cellvars:
            owner = owner.field("cell_contents")
        cls = frame.locals[names.index("__class__")].force().field("cell_contents")
        if owner is None or cls is None:
            raise self.error(RuntimeError)
        return cls, owner

    def caller(self, level: int) -> tuple[Value, str, int] | None:
        real = [f for f in self.frames if not (f.globals.source and f.globals.source.trusted)]
        if level > len(real):
            return None
        frame = real[-max(level, 1)]
        return frame.globals, frame.listing.code.co_filename, frame.lineno

    def is_in_try_block(self) -> bool:
        return any(frame.instructions[frame.index].handler for frame in self.frames)

    def library_locals(self) -> dict[str, Value] | None:
        if not self.frames or not self.frames[-1].is_library:
            return None
        frame, found = self.frames[-1], {}
        cells = (*frame.listing.code.co_cellvars, *frame.listing.code.co_freevars)
        for name, value in zip(frame.listing.slot_names, frame.locals):
            if value := value.force().field("cell_contents") if value and name in cells else value:
                found[name] = value
        return found

    def require_no_cleanup(self) -> None:
        """Break the graph if a traced generator is left suspended inside `try` or `with`.

        Freeing such a generator runs its cleanup code, which only a real generator can do.
        """
        for generator in self.generators:
            frame = generator.frame
            if not generator.finished and frame.instructions[frame.index].handler:
                raise generator.escapes


def _name_arguments(frame: Frame) -> None:
    """Label the sources of the decorated function's arguments with their names, for reports."""
    for name, value in zip(frame.listing.slot_names, frame.locals):
        source = value and value.source
        if type(source) is Item and not source.label and source.base.label in (ARGS, KWARGS):
            source.label = Name(name)
