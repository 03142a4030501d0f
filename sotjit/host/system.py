"""All that sotjit asks of the operating system. It comes from `linux` or from `windows`."""

import sys

from sotjit.host import supported  # noqa: F401

if sys.platform == "win32":
    from sotjit.host.windows import *  # noqa: F403
else:
    from sotjit.host.linux import *  # noqa: F403
