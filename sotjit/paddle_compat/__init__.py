"""The only package that names a private part of Paddle, or patches it.

All that a new version of Paddle may change without notice is here. The rest of sotjit uses Paddle's
documented API and these modules, as `tests/paddle_compat/test_private_parts.py` checks.

| Module | What it reaches in Paddle |
| --- | --- |
| `versions` | The supported versions, and how they differ |
| `patches` | Every attribute that sotjit replaces |
| `tensors`, `zero_copy` | A tensor's memory, version and LoD |
| `framework` | Process-wide state, places and dtypes |
| `ops` | The C++ ops, and the tables of their parameters |
| `layers` | The attributes in which Layers and optimizers keep their members |
| `lbfgs` | The members of the L-BFGS optimizer, and the version of its code |
| `generator` | The state of the random generator |
| `autograd/` | The autograd engine, its nodes, and the bridge to compiled backward passes |
| `traced` | Private functions for which the tracer needs a rule |
| `jit` | `to_static`, its markers, and Layers from `paddle.jit.load` |
| `pir`, `inference`, `spmd` | Static programs, model files and predictors, and sharding rules |
"""
