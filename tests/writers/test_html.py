"""The HTML pages, as a real browser builds them."""

import json
import re
import subprocess
from urllib.parse import unquote

import pytest

from gpuvalidate.fleet.summary import summarize
from gpuvalidate.report.model import CheckResult, Finding, Report
from gpuvalidate.writers.fleet_html import render as render_fleet
from gpuvalidate.writers.html import render
from tests.support import measured, parts

VALIDATORS = ("driver", "toolkit", "glibc", "cuda", "health", "devchar", "device-plugin")
HOSTILE = """"'></pre></title><script>document.title='owned'</script><img src=x onerror=alert(1)>&amp;"""
MISMATCH = Finding(
    "driver.version-mismatch",
    "driver",
    "node",
    "Driver 550.127.05 is installed, but module 550.90.12 is still loaded",
    ["/proc/driver/nvidia/version: 550.90.12", "/usr/lib64/libcuda.so.1 -> libcuda.so.550.127.05"],
    "Drain the node and reboot it",
    ["cuda.init"],
)
NARROW_LINK = Finding("health.pcie-width", "health", "gpu 0000:1a:00.0", "The link is x8 of x16", ["x8"], "Reseat it")


def node_report(number):
    """Every 40th node fails, every 97th warns, and one gives no answer."""
    report = Report(node=f"gpu-{number}", verdict="pass", version="1.0", inventory={"driver": "550.90.12"})
    statuses = {}
    if number == 333:
        return Report(node=report.node, verdict="undecided", problems=["The pod did not start"])
    if number % 40 == 0:
        report.verdict, report.causes, statuses = "fail", [MISMATCH], {"driver": "failed", "cuda": "blocked"}
    elif number % 97 == 0:
        report.warnings, report.inventory, statuses = [NARROW_LINK], {"driver": "535.104.05"}, {"health": "warned"}
    report.checks = [CheckResult(f"{name}.check", name, statuses.get(name, "passed")) for name in VALIDATORS]
    return report


def hostile_report():
    finding = Finding(*[HOSTILE] * 4, [HOSTILE, "\x1b[2J\u202e\udcff"], HOSTILE, [HOSTILE], tuned=HOSTILE)
    texts = dict.fromkeys(("node", "started", "version"), HOSTILE)
    lists = {key: [finding] for key in ("causes", "warnings", "ignored")}
    checks = [CheckResult(HOSTILE, HOSTILE, "failed", reason=HOSTILE)]
    inventory = {HOSTILE: HOSTILE, "gpus": [{HOSTILE: [HOSTILE]}]}
    return Report(
        verdict="fail", checks=checks, inventory=inventory, problems=[HOSTILE], repairs=[HOSTILE], **texts, **lists
    )


@pytest.fixture
def browse(tmp_path):
    """browse(page, script) opens the page in a frame, and gives what the script returns of it as `page`."""

    def run(page, script):
        (tmp_path / "page.html").write_text(page)
        (tmp_path / "frame.html").write_text(
            "<iframe src='page.html' width=1200 height=800></iframe><script>onload = () => {"
            f"const page = frames[0].document, all = s => [...page.querySelectorAll(s)], ask = () => {{{script}}};"
            "document.title = encodeURIComponent(JSON.stringify(ask())); }</script>"
        )
        quiet = ["--disable-background-networking", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom", *quiet]
        command = [parts.program("chromium"), *flags, f"--user-data-dir={tmp_path}", (tmp_path / "frame.html").as_uri()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert "Content Security Policy" not in done.stderr
        return json.loads(unquote(re.search("<title>(.*)</title>", done.stdout)[1]))

    return run


def test_causes_come_first_and_nothing_is_fetched():
    for page in (render(node_report(40)), render_fleet(summarize(map(node_report, range(1, 100))))):
        assert re.search("<h2>(.*?)</h2>", page)[1] == "Causes"
        assert MISMATCH.fix in page and "libcuda.so.1 -&gt; libcuda.so.550.127.05" in page
        assert not re.search(r'\bsrc=|href="[^#]|url\(|@import', page)


def test_a_fleet_without_nodes_says_why():
    assert "No GPU node was found" in render_fleet(summarize([]))


@pytest.mark.parametrize("make", [render, lambda report: render_fleet(summarize([report]))], ids=["node", "fleet"])
def test_hostile_text_stays_text(browse, make):
    seen = browse(
        make(hostile_report()),
        """return {summary: all('h3')[0].textContent, evidence: all('pre')[0].textContent, title: page.title,
                   planted: all('img, [onerror]').length + all('script').filter(s => /owned/.test(s.text)).length}""",
    )
    assert (seen["summary"], seen["planted"]) == (HOSTILE, 0)
    assert seen["evidence"] == f"{HOSTILE}\n\\x1b[2J\\u202e\\udcff"
    assert seen["title"].startswith("FAIL ")


def test_a_thousand_nodes_stay_usable(browse):
    page = render_fleet(summarize(map(node_report, range(1, 1001))))
    assert len(page) < 1_000_000
    seen = browse(
        page,
        """const shown = () => all('#grid > tbody > tr').filter(r => r.offsetHeight).map(r => r.cells[0].textContent);
        const top = s => all(s)[0].getBoundingClientRect().top, box = page.getElementById('filter');
        const typed = text => { box.value = text; box.dispatchEvent(new Event('input')); return shown(); };
        const seen = {order: shown(), overflow: page.documentElement.scrollWidth > 1200, cause: top('article')};
        all('.scroll')[0].scrollTop = 9000;
        seen.header = top('#grid thead th') - top('.scroll');
        seen.filtered = [typed('FAIL').length, typed('535.104').length, typed('pcie-width gpu-97')];
        all('article a')[0].click();
        seen.linked = page.getElementById(all('article a')[0].hash.slice(1)).cells[0].textContent;
        seen.afterwards = shown().length;
        return seen""",
    )
    assert (len(seen["order"]), seen["order"][0], seen["order"][25:27]) == (1000, "gpu-40", ["gpu-333", "gpu-97"])
    assert seen["cause"] < 500 and abs(seen["header"]) < 2 and not seen["overflow"], "causes in view, header pinned"
    assert seen["filtered"] == [25, 10, ["gpu-97", "gpu-970"]]
    assert (seen["linked"], seen["afterwards"]) == ("gpu-40", 1000)


@pytest.mark.parametrize("size", [5, 5000])
def test_the_first_screen_shows_every_node_and_the_first_cause(browse, size):
    seen = browse(
        render_fleet(summarize(map(node_report, range(38, 38 + size)))),
        """const tiles = all('#overview .cards a, #overview .squares a'), box = each => each.getBoundingClientRect();
        const colour = tile => frames[0].getComputedStyle(tile).backgroundColor;
        return {shown: tiles.filter(tile => box(tile).width >= 6 && box(tile).right < 1200).length,
                cause: box(all('article h3')[0]).bottom, standsOut: colour(tiles[2]) != colour(tiles[1]),
                linked: page.getElementById(tiles[2].hash.slice(1)).cells[0].textContent}""",
    )
    assert (seen["shown"], seen["linked"], seen["standsOut"], seen["cause"] < 800) == (size, "gpu-40", True, True)


def test_each_measurement_is_plotted_and_its_outlier_is_marked(browse):
    reports = measured.nodes(40)
    reports[7].node = HOSTILE
    measured.scale(reports[7], 3, 0.8, "memory-bandwidth")
    seen = browse(
        render_fleet(summarize(reports)),
        """const box = element => element.getBoundingClientRect(), dot = all('circle')[0], plot = dot.closest('svg');
        const bars = [...plot.querySelectorAll('rect')].map(box), style = frames[0].getComputedStyle;
        const seen = {
            titles: all('figcaption strong').map(title => title.textContent), dots: all('circle').length,
            tip: dot.textContent, planted: all('img, [onerror]').length,
            inside: box(plot).left < box(dot).left && box(dot).width > 5 && bars.every(bar => bar.height > 0),
            overItsBar: Math.abs(box(dot).left + box(dot).width / 2 - bars[0].left) < 6,
            gap: bars[1].left - box(dot).right,
            coloured: style(dot).fill != style(plot.querySelector('rect')).fill};
        const filter = page.getElementById('filter');
        filter.value = 'no such node';
        filter.dispatchEvent(new Event('input'));
        dot.dispatchEvent(new MouseEvent('click', {bubbles: true}));
        const row = page.querySelector(dot.parentNode.getAttribute('href'));
        seen.row = [row.cells[0].textContent, row.cells[1].textContent, row.hidden];
        return seen""",
    )
    assert (seen["titles"], seen["dots"], seen["planted"]) == (["memory-bandwidth", "host-to-device"], 1, 0)
    assert seen["inside"] and seen["overItsBar"] and seen["coloured"] and seen["gap"] > 100, seen
    assert seen["tip"].startswith(f"{HOSTILE}, {measured.subject(3)}: ")
    assert seen["row"] == [HOSTILE, "warn", False]
