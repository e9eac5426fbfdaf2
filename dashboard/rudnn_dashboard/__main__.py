"""What `rudnn dashboard` starts: python -m rudnn_dashboard PORT FOLDER..."""

import json
import os
import sys
from pathlib import Path

from streamlit.web import cli

from rudnn_dashboard._source import FOLDERS_VARIABLE, newest_history
from rudnn_dashboard._style import BLUE

_SETTINGS = {
    "server.address": "localhost",
    "server.headless": "true",
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": "false",
    "client.toolbarMode": "minimal",
    "client.showErrorLinks": "false",
    "runner.magicEnabled": "false",
    "runner.postScriptGC": "false",  # a full collection after each script holds up its last messages
    "theme.light.primaryColor": BLUE,
    "theme.dark.primaryColor": BLUE,
}

if __name__ == "__main__":
    port, *folders = sys.argv[1:]
    os.environ[FOLDERS_VARIABLE] = json.dumps(folders)
    newest_history()  # ready before the address is printed
    settings = [f"--{name}={value}" for name, value in {**_SETTINGS, "server.port": port}.items()]
    cli.main(["run", str(Path(__file__).with_name("_app.py")), *settings], prog_name="streamlit")
