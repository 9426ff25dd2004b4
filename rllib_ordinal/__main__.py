"""`python -m rllib_ordinal` is the `rllib` command."""

import sys

from rllib_ordinal.cli.main import main

sys.exit(main())
