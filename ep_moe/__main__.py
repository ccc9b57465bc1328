import sys

from ep_moe.cli import main

sys.exit(main())
