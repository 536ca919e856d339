"""Drives Chromium with a user's mouse, fingers and keys, over the DevTools protocol."""

import contextlib
import json
import os
import shutil
import subprocess
from urllib.parse import urldefrag

import pytest

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-smooth-scrolling",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
]
KEY_CODES = {"Backspace": 8, "Enter": 13, "ArrowUp": 38, "ArrowDown": 40}


@contextlib.contextmanager
def chromium(profile):
    """Yields a `Tab`."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # The protocol's pipes are descriptors 3 and 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", "timeout", "400", program, *flags, "about:blank"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()


class Tab:
    """An error in the page's script fails the test."""

    def __init__(self, process):
        self._process = process
        self._unread = b""
        self._sent = 0
        self._events = []
        self._session = {}
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        self.send("Runtime.enable")
        self.send("Page.enable")

    def send(self, method, **params):
        self._sent += 1
        command = {"id": self._sent, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        return next(message["result"] for message in iter(self._receive, None) if message.get("id") == self._sent)

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "Chromium has gone"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        assert "error" not in message and message.get("method") != "Runtime.exceptionThrown", message
        self._events.append(message.get("method"))
        return message

    def _navigate(self, method, loads=True, **params):
        # The second event is no sign of a load: a page causes it whenever it saves its view in the history.
        arrived = "Page.loadEventFired" if loads else "Page.navigatedWithinDocument"
        self._events.clear()
        self.send(method, **params)
        while arrived not in self._events:
            self._receive()
        self.settle()

    def settle(self):
        """Waits for two frames, by when the page has had its events."""
        self.ask("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def open(self, file, width=1400, touch=False):
        self.send("Emulation.setTouchEmulationEnabled", enabled=touch)
        self.resize(width)
        self._navigate("Page.navigate", url=file.as_uri())

    def resize(self, width):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)

    def back(self):
        self.settle()
        history = self.send("Page.getNavigationHistory")
        here = history["entries"][history["currentIndex"]]
        before = history["entries"][history["currentIndex"] - 1]
        loads = urldefrag(before["url"]).url != urldefrag(here["url"]).url
        self._navigate("Page.navigateToHistoryEntry", loads=loads, entryId=before["id"])

    def reload(self):
        self.settle()  # After a click on a link, the page saves its view in a later event.
        self._navigate("Page.reload")

    def ask(self, code):
        reply = self.send("Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, code):
        """Evaluates `code` for each `node` that matches and is not hidden."""
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.ask(f"{nodes}.filter(node => node.checkVisibility()).map(node => {code})")

    def texts(self, selector):
        return self.each(selector, "node.textContent")

    def text(self, selector="body"):
        """What a reader sees there, with single spaces."""
        return " ".join(" ".join(self.each(selector, "node.innerText")).split())

    def options(self, menu):
        return self.ask(f"[...document.getElementById({menu!r}).options].map(option => option.textContent)")

    def chosen(self, *menus):
        return [self.ask(f"document.getElementById({menu!r}).selectedOptions[0]?.textContent") for menu in menus]

    def choose(self, menu, start):
        """Goes with the arrow keys to the option that starts so."""
        self.ask(f"document.getElementById({menu!r}).focus()")
        for _ in self.options(menu):
            wanted = [option.startswith(start) for option in self.options(menu)].index(True)
            now = self.ask(f"document.getElementById({menu!r}).selectedIndex")
            if now == wanted:
                return
            self.press("ArrowDown" if now < wanted else "ArrowUp")
        pytest.fail(f"the menu {menu} does not reach {start}")

    def press(self, key):
        for kind in ("rawKeyDown", "keyUp"):
            self.send("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=KEY_CODES[key])

    def type(self, selector, text):
        """Replaces what a field holds."""
        self.click(selector)
        self.ask("document.activeElement.select()")
        self.press("Backspace")
        for character in text:
            self.send("Input.dispatchKeyEvent", type="keyDown", text=character)

    def place(self, selector, index=0):
        """Scrolls to an element, and returns its middle."""
        box = self.ask(
            f"(node => (node.scrollIntoView({{block: 'center'}}), node.getBoundingClientRect().toJSON()))"
            f"(document.querySelectorAll({json.dumps(selector)})[{index}])"
        )
        return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}

    def click(self, selector, index=0):
        place = self.place(selector, index)
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def hover(self, place):
        self.send("Input.dispatchMouseEvent", type="mouseMoved", **place)
        self.settle()

    def touch(self, first, *others):
        """Puts a finger down, moves it through the other places, and lifts it."""
        self.settle()  # A touch is aimed by the last frame, which must have any scrolling in it.
        self.send("Input.dispatchTouchEvent", type="touchStart", touchPoints=[first])
        for place in others:
            self.send("Input.dispatchTouchEvent", type="touchMove", touchPoints=[place])
        self.send("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        self.settle()
