"""Headless Chromium, for the tests of the pages. It can reach nothing but loopback."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver

from benchmarks.serving.servers import wait_until
from tests.serving_support import need

PHONE = 360  # pixels across a small phone
FLAGS = (
    "headless",
    "disable-gpu",
    "disable-quic",
    "no-first-run",
    "disable-background-networking",
    "disable-component-update",
    "disable-sync",
    "disable-dev-shm-usage",
    "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser(webdriver.Chrome):
    def shown(self, selector):
        """The element, once it is on the page and visible."""
        wait_until(lambda: any(e.is_displayed() for e in self.find_elements("css selector", selector)), 120)
        return next(e for e in self.find_elements("css selector", selector) if e.is_displayed())

    def texts(self, selector):
        """The visible text of each match; a hidden one gives an empty string."""
        return [element.text for element in self.find_elements("css selector", selector)]

    def press(self, *keys):
        """Type into whatever has the focus."""
        self.switch_to.active_element.send_keys(*keys)

    def set_width(self, width=PHONE):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def on_screen(self, element):
        """Whether all of the element is in the window, and nothing covers its middle."""
        script = """
            const box = arguments[0].getBoundingClientRect();
            const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
            return box.top >= 0 && box.bottom <= innerHeight && arguments[0].contains(top);
        """
        return self.execute_script(script, element)

    def scrolls_sideways(self):
        return self.execute_script("const e = document.documentElement; return e.scrollWidth > e.clientWidth")

    def fetched(self):
        """The URLs that the page has loaded or called."""
        return self.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")

    def errors(self):
        """Errors of scripts and of the content policy since the last call, without those of HTTP statuses."""
        return [entry["message"] for entry in self.get_log("browser") if entry["source"] != "network"]


@contextmanager
def chromium():
    """Starting it takes a second or two, so share one among the tests of a module."""
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    need(program and driver, "chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (*FLAGS, *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with Browser(options, webdriver.ChromeService(driver)) as browser:
        yield browser
