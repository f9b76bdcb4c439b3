"""The page as a browser lays it out."""

import dataclasses
import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.cli.reports import all_different, ddp_guard, mismatch, save
from tests.log_analysis.samples import raised, started, watchdog

MARKUP = """"'></title></style><img src=x onerror=alert(1)><script>alert(1)</script>{{ 7*7 }}"""

# The pages allow no script, so a page around them does the measuring.
PROBE = """<pre id="out"></pre>%s<script>
const views = [...document.querySelectorAll("iframe")];
onload = () => out.textContent = JSON.stringify(Object.fromEntries(views.map(frame => {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  return [frame.name, {
    height: page.querySelector("main").offsetHeight,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    headline: page.querySelector("h1").innerText,
    parts: all("main h1, section[id]").sort((a, b) => a.offsetTop - b.offsetTop).map(part => part.id || "verdict"),
    divergence: all("td.divergence").map(cell => cell.innerText.split("\\n")[0]),
    backgrounds: [...new Set(all(".timeline td").map(cell => getComputedStyle(cell).backgroundColor))],
    stacks: all(".card .ranks").map(label => label.innerText),
    bars: all(".bars i").map(bar => bar.offsetWidth),
    squares: all(".map i").filter(square => square.offsetWidth >= 4).length,
    foreign: all("script, img, iframe, [onerror], [src], a[href], link:not([href^='data:'])").length,
    loaded: frame.contentWindow.performance.getEntriesByType("resource").length,
    text: page.body.textContent.includes(%s),
  }];
})));
</script>"""


def marked_up(value):
    """The same record with markup in every text."""
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **{name: marked_up(field) for name, field in vars(value).items()})
    if isinstance(value, tuple):
        return tuple(map(marked_up, value))
    return MARKUP + "W" * 300 if isinstance(value, str) else value


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("chromium is not on PATH")
    folder = tmp_path_factory.mktemp("pages")
    incidents = {
        "three": mismatch(),
        "many": mismatch(1024, 700),
        "different": all_different(1024),
        "markup": marked_up(mismatch()),
    }
    sources = {name: save(folder / name, incident) for name, incident in incidents.items()}
    sources["log"] = folder / "job.log"
    sources["log"].write_text(started(2) + raised(1, f"ValueError: {MARKUP}") + watchdog(0))
    for name, source in sources.items():
        assert ddp_guard("explain", source, "--html", folder / f"{name}.html").exit_code == 0
    views = [(name, name, 1280) for name in sources] + [("phone", "three", 400)]
    frames = "".join(
        f'<iframe name="{view}" src="{name}.html" width="{width}"></iframe>' for view, name, width in views
    )
    (folder / "probe.html").write_text(PROBE % (frames, json.dumps(MARKUP).replace("<", "\\u003c")))

    command = [
        *_without_network(),
        browser,
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--allow-file-access-from-files", f"--user-data-dir={folder / 'profile'}", "--dump-dom"),
        (folder / "probe.html").as_uri(),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    measured = re.search('<pre id="out">(.+?)</pre>', done.stdout, re.S)
    assert measured, done.stderr
    return json.loads(html.unescape(measured[1]))


def _without_network():
    """A network namespace with no route out, where this user may make one."""
    prefix = ["unshare", "--net"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else []


def test_the_verdict_comes_first_and_the_divergence_is_marked(pages):
    page = pages["three"]
    assert page["headline"] == mismatch().summary
    assert page["parts"] == ["verdict", "collectives", "batches", "map", "stacks", "ranks"]
    assert page["divergence"] == ["all_gather", "broadcast"]
    assert len(page["backgrounds"]) == 2
    assert page["stacks"] == ["rank 1", "ranks 0, 2"]
    assert page["bars"][0] == page["bars"][2] > page["bars"][1]


def test_1024_ranks_take_no_more_than_two_screens(pages):
    page = pages["many"]
    assert page["height"] < 1600
    assert page["squares"] == 1024
    assert page["stacks"] == ["rank 700", "ranks 0-699, 701-1023"]
    assert pages["different"]["height"] < 3200


def test_users_text_stays_text(pages):
    assert pages["markup"]["headline"].startswith(MARKUP)
    assert pages["log"]["text"]


def test_no_page_loads_anything_or_is_wider_than_its_window(pages):
    faults = {name: (page["foreign"], page["loaded"], page["overflow"]) for name, page in pages.items()}
    assert faults == dict.fromkeys(pages, (0, 0, 0))
