"""The command as a whole process."""

import subprocess
import sys

# Stands for a command that leaves a thread at work. `Shutdown` shows whether the interpreter is torn down under it.
SCRIPT = """
import atexit, os, sys, threading
from coda_agent import cli

class Shutdown:
    def __del__(self, leave=os._exit):
        leave(134)

def command():
    sys.shutdown = Shutdown()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    atexit.register(print, "cleaned up")
    sys.exit(3)

cli.run_command = command
cli.main()
"""


def test_a_command_that_leaves_a_thread_at_work_cleans_up_and_exits_with_its_own_status():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout) == (3, "cleaned up\n"), done.stderr
