"""Terminates a child process when its parent exits, because a killed parent cannot terminate its children.

This module imports nothing from the package, so that child processes start quickly.
"""

import os
import threading
import time

_POLL_INTERVAL_S = 0.2


def exit_with_parent(parent_pid: int) -> None:
    """Starts a daemon thread that exits this process with status 1 once its parent has exited.

    It relies on the reparenting of orphan processes in POSIX. `multiprocessing.parent_process()` is no alternative,
    because it has no sentinel in a loky worker.

    Args:
        parent_pid: The parent's `os.getpid()`. The child cannot look it up, since the parent may have exited already.
    """

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_POLL_INTERVAL_S)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
