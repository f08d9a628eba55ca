import sys

from ringcoll._cli import main

sys.exit(main())
