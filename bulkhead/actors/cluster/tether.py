"""Runs a `bulkhead` command that dies with its parent, whose process id comes first."""

import os
import sys

from bulkhead.actors.child import die_with_parent

die_with_parent(int(sys.argv[1]))
os.execv(sys.executable, [sys.executable, "-P", "-m", "bulkhead", *sys.argv[2:]])
