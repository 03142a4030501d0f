"""Compiles a model ahead of time, into a folder that runs with no Paddle and no sotjit.

saved_models, functions   trace a run of ops for given tensors
probes, exploration       find the traces that all sizes, branches and turns need
native_calls              compiles each trace for a target
builds                    joins a target's fragments into one program of the register machine
weights_file, description, linking, folder   write it out, with `standalone/`
"""
