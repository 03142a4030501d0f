"""The placement and precision marks in force on each thread.

Markers are ordinary Python that sets `active.marks` to a `Marks`, or to None for no marks. The
tracer follows that like any other attribute, and stamps each node with what it finds there.
"""

import threading

active = threading.local()
