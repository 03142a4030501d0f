"""Rewrites a program of benchmarks/programs/ so that the body of `step` stands in its loop.

    @paddle.no_grad()                       results = []
    def step(x):                            for number in range(STEPS):
        model = choose(x)                       x, = batch(number)
        return model(x)                         with paddle.no_grad():
                                                    model_ = choose(x)
    if __name__ == "__main__":                      result = model_(x)
        print([float(step(*batch(n))) ...       results.append(float(result))

Here the program also has a global `model`, so the local of that name is renamed.
"""

import ast
import builtins
import symtable
from pathlib import Path

# What replaces the program's last statement. `STEP` stands for the inlined call: it reads `number`
# and sets `result`.
FORMS = {
    "module": """
results = []
for number in range(int(sys.argv[1]) if sys.argv[1:] else STEPS):
    STEP
    results.append(float(result))
print(results)
""",
    "main": """
def main():
    results = []
    for number in range(int(sys.argv[1]) if sys.argv[1:] else STEPS):
        STEP
        results.append(float(result))
    print(results)

if __name__ == "__main__":
    main()
""",
    "fit": """
class Callback:
    def on_step_begin(self, number): pass
    def on_step_end(self, number, logs): pass
    def on_end(self): pass

class History(Callback):
    def __init__(self):
        self.results = []
    def on_step_end(self, number, logs):
        self.results.append(logs["result"])
    def on_end(self):
        print(self.results)

class Progress(Callback):
    def on_step_end(self, number, logs):
        if number % 100 == 0:
            print(f"step {number}: {logs['result']:.4f}")

class Trainer:
    def __init__(self, callbacks):
        self.callbacks, self.steps_done = callbacks, 0
    def fit(self, steps):
        try:
            for number in range(steps):
                for callback in self.callbacks:
                    callback.on_step_begin(number)
                STEP
                logs = {"result": float(result)}
                self.steps_done += 1
                for callback in self.callbacks:
                    callback.on_step_end(number, logs)
        except KeyboardInterrupt:
            print(f"interrupted after {self.steps_done} steps")
        finally:
            for callback in self.callbacks:
                callback.on_end()

if __name__ == "__main__":
    Trainer([Progress(), History()]).fit(int(sys.argv[1]) if sys.argv[1:] else STEPS)
""",
    "generator": """
def train(steps):
    for number in range(steps):
        STEP
        yield result

if __name__ == "__main__":
    print([float(each) for each in train(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
""",
}


def _bound(scope: symtable.SymbolTable) -> set[str]:
    return {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_local()}


def _mentioned(scope: symtable.SymbolTable) -> set[str]:
    """The names that a scope and those inside it bind or read."""
    return set(scope.get_identifiers()).union(*map(_mentioned, scope.get_children()))


def _rename(step: ast.FunctionDef, names: set[str], taken: set[str]) -> None:
    """Appends underscores to each of `names`, until it is none of `taken`."""
    for name in sorted(names):
        fresh = name
        while fresh in taken:
            fresh += "_"
        taken = taken | {fresh}
        for node in (node for part in (step.args, *step.body) for node in ast.walk(part)):
            if isinstance(node, ast.Name) and node.id == name:
                node.id = fresh
            elif isinstance(node, ast.arg) and node.arg == name:
                node.arg = fresh


def _inlined_call(step: ast.FunctionDef) -> list[ast.stmt]:
    """Statements that do what `result = step(*batch(number))` does."""
    *body, last = step.body
    if [node for node in ast.walk(step) if isinstance(node, ast.Return)] != [last]:
        raise ValueError("`step` must have one `return`, as its last statement")
    body += ast.parse(f"result = {ast.unparse(last.value)}").body
    if step.decorator_list:
        body = [ast.With([ast.withitem(each) for each in step.decorator_list], body, lineno=0)]
    targets = "".join(f"{each.arg}, " for each in step.args.args)
    return [*ast.parse(f"{targets}= batch(number)" if targets else "batch(number)").body, *body]


def inline(source: str, form: str) -> str:
    """The program's source, with its loop written in one of `FORMS`."""
    *statements, _ = ast.parse(source).body
    (step,) = (x for x in statements if isinstance(x, ast.FunctionDef) and x.name == "step")
    program, loop = (symtable.symtable(text, form, "exec") for text in (source, FORMS[form]))
    if both := _bound(program) & (_mentioned(loop) - {"sys", "STEPS"}):
        raise ValueError(f"the program and the form {form!r} both use {', '.join(sorted(both))}")
    outer = _bound(program) | _mentioned(loop) | set(vars(builtins))
    shadowing = _bound(program.lookup("step").get_namespace()) & outer
    _rename(step, shadowing, outer | _mentioned(program))

    class Splice(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> ast.Expr | list[ast.stmt]:
            return _inlined_call(step) if ast.unparse(node) == "STEP" else node

    statements.remove(step)
    statements += Splice().visit(ast.parse(FORMS[form])).body
    return ast.unparse(ast.Module(statements, [])) + "\n"


def write_variant(program: Path, form: str, folder: Path) -> Path:
    variant = folder / f"{program.stem}_{form}.py"
    variant.write_text(inline(program.read_text("utf-8"), form), "utf-8")
    return variant
