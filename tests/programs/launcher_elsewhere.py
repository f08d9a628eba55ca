"""The `ringcoll` command under another host name, so that it treats every rank as remote."""

import os
import sys

from ringcoll._cli import main

system, _, *rest = os.uname()
os.uname = lambda: os.uname_result((system, "elsewhere", *rest))
sys.exit(main())
