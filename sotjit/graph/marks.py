"""The placement and precision marks in force on each thread.

Directives are ordinary Python that sets `active.marks` to a `Marks`, or to None for no marks. The
tracer follows that like any other attribute, and copies its value to each node.
"""

import threading

active = threading.local()
