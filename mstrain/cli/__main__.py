"""`python -m mstrain.cli`."""

import sys

from mstrain.cli import main

sys.exit(main())
