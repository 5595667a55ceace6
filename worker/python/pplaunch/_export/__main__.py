import sys

from pplaunch._export.command import main

sys.exit(main(sys.argv[1:]))
