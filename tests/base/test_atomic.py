"""What a killed write leaves is cleared by the next, and nothing else is."""

import subprocess
import sys

from ctfast.base.atomic import replacing

KILLED = """
import os, sys
from ctfast.base.atomic import replacing
with replacing(sys.argv[1]) as path:
    path.write_text("half")
    os.kill(os.getpid(), 9)
"""


def test_the_next_write_clears_a_killed_one_and_spares_a_running_one(tmp_path):
    (tmp_path / ".ctfast-mine").mkdir()
    (tmp_path / ".ctfast-mine" / "notes").touch()
    with replacing(tmp_path / "slow") as slow:
        slow.write_text("slow")
        subprocess.run([sys.executable, "-c", KILLED, tmp_path / "killed"])
        assert len(list(tmp_path.iterdir())) == 3
        with replacing(tmp_path / "quick") as quick:
            quick.write_text("quick")
    assert {path.name for path in tmp_path.iterdir()} == {".ctfast-mine", "quick", "slow"}
