"""Time Quire beside the other attention kernels: the same as `quire bench`."""

import sys

from vllm_plugin.tools import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
