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


def test_installing_is_quick():
    """Nothing is collected meanwhile, and what few programs need is left for its first use."""
    source = """
        import gc, sys
        import paddle

        gc.set_threshold(300, 5, 5)
        before, collections = set(sys.modules), []
        gc.callbacks.append(lambda phase, _: phase == "start" and collections.append(phase))
        import sotjit
        gc.callbacks.clear()
        assert len(collections) < 10 and gc.get_threshold() == (300, 5, 5), len(collections)
        sotjit.install(auto=True)
        slow = {"paddle.jit.sot", "sotjit.parallel", "sotjit.testing"}
        assert not slow & (set(sys.modules) - before)
        sotjit.uninstall()

        from paddle.jit.sot import psdb
        from sotjit import *
        assert parallel.plan and testing.assert_results and not hasattr(sotjit, "absent")
        print(symbolic_translate(lambda: psdb.in_sot())())
    """
    assert run(source) == "True"
