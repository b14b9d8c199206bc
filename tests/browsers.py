"""Real browsers and a real JupyterLab, which talk to nothing but files and each other."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from marionette_driver.marionette import Marionette
from playwright.sync_api import expect, sync_playwright

CHROMIUM, FIREFOX = shutil.which("chromium"), shutil.which("firefox-esr")
SECONDS = 60
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SERVER = [
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--IdentityProvider.token=test"),
    *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly", "--LabApp.expose_app_in_browser=True"),
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
expect.set_options(timeout=SECONDS * 1000)


def soon(condition):
    """What `condition` returns, once that is true."""
    deadline = time.monotonic() + SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


@contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE) as browser:
        yield browser


@contextmanager
def firefox(folder):
    """Debian's Firefox, which Playwright cannot drive, with its profile in `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    offline = {"network.dns.disabled": True, "network.proxy.type": 0}
    browser = Marionette(
        bin=FIREFOX, port=port, headless=True, prefs=offline, workspace=str(folder), gecko_log=str(folder)
    )
    try:
        browser.start_session()
        yield browser
    finally:
        browser.cleanup()


@contextmanager
def jupyterlab_page(browser, folder, path, **viewport):
    """A page that shows the file `path` in a JupyterLab on `folder`. It may talk to nothing but that server."""
    settings = folder / ".jupyter/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"fetchNews": "false", "checkForUpdates": false}')
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(homes, str(folder / ".jupyter"))
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *SERVER], cwd=folder, env=environment) as server:
        try:
            record = soon(lambda: "".join(path.read_text() for path in folder.glob(".jupyter/jpserver-*.json")))
            address, faults = f"http://127.0.0.1:{json.loads(record)['port']}/", []
            with browser.new_page(viewport={"width": 1280, "height": 900} | viewport) as page:
                page.set_default_timeout(SECONDS * 1000)
                page.route(re.compile(f"^(?!(blob:)?{re.escape(address)})"), lambda route: faults.append(route.abort()))
                page.on("dialog", lambda dialog: faults.append(dialog.dismiss()))
                page.goto(f"{address}doc/tree/{path}?token=test")
                yield page
            assert not faults
        finally:
            server.terminate()
