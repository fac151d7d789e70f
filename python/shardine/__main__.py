import sys

from shardine._command import main

sys.exit(main())
