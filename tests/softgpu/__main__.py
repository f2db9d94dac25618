"""`python -m tests.softgpu COMMAND...` runs a command with software GPUs in sight."""

import os
import sys

from tests.softgpu.build import environment

settings = os.environ | environment()
if command := sys.argv[1:]:
    os.execvpe(command[0], command, settings)
