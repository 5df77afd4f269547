"""The releases of SGLang that the plug-in was tested with.

`releases.json` has the digests of the code that we hook or rely on. To write it again, run
`python -m muse_kernels.servers.sglang.releases FOLDER...`, with the folders that those releases are installed in.
"""

import sys
from pathlib import Path

from muse_kernels.servers.releases import Releases, names_in
from muse_kernels.servers.sglang import PARTS, SGLANG, modules_for

RELEASES = Releases(SGLANG, "sglang.srt", Path(__file__).with_suffix(".json"))

if __name__ == "__main__":
    RELEASES.write(sys.argv[1:] or sys.exit(__doc__), names_in(modules_for(PARTS)))
