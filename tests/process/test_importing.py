"""Importing sotjit leaves Paddle and the process as they were."""

from support.processes import run


def test_importing_patches_nothing():
    source = """
        import gc, os, signal, sys, warnings
        import paddle

        def state():
            modules = [x for name, x in sys.modules.items() if name.startswith("paddle")]
            classes = [x for each in modules for x in vars(each).values() if isinstance(x, type)]
            flags = paddle.base.core.globals()
            return {
                **{(id(x), name): id(v) for x in modules + classes for name, v in vars(x).items()},
                **{name: flags[name] for name in flags.keys()},
                "environment": dict(os.environ),
                "imports": (sys.path.copy(), sys.meta_path.copy()),
                "filters": warnings.filters.copy(),
                "collector": (gc.isenabled(), gc.get_threshold(), gc.callbacks.copy()),
                "handlers": [*map(signal.getsignal, signal.valid_signals())],
                "threads": os.listdir("/proc/self/task"),
                "generator": paddle.get_rng_state()[0].__getstate__(),
            }

        number = lambda: int(paddle.to_tensor(1).name.rpartition("_")[2])
        first, before = number(), state()
        import sotjit
        after = state()
        print([key for key in before if after[key] != before[key]], number() - first)
    """
    assert run(source) == "[] 1"
