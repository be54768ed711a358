"""Takes the picture of a report that the README shows: python scripts/screenshot.py REPORT.html PICTURE.png"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
OFFLINE += ["--host-resolver-rules=MAP * ~NOTFOUND"]

if __name__ == "__main__":
    if len(sys.argv) != 3 or not Path(sys.argv[1]).is_file():
        sys.exit(__doc__)
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        sys.exit("No Chromium on PATH. Install it, as with: apt-get install chromium")
    report, picture = (Path(name).resolve() for name in sys.argv[1:])
    with tempfile.TemporaryDirectory() as profile:
        flags = ["--headless", "--disable-gpu", "--no-first-run", "--hide-scrollbars", f"--user-data-dir={profile}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)  # It does not start as root otherwise.
        flags += ["--window-size=1200,1000", f"--screenshot={picture}"]
        subprocess.run([browser, *OFFLINE, *flags, report.as_uri()], check=True, capture_output=True)
    print(picture)
