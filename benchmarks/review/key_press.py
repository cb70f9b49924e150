"""How long a reviewer waits after a key press, in a small store and in a large one.

python -m benchmarks.review.key_press [--slides 2000] [--sperm 2000]

One drawn field is analysed. All other fields and slides have copies of its rows.
"""

import argparse
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from benchmarks.labelled_data import FIELD, UM_PER_PX
from benchmarks.large_store import publish_rows
from benchmarks.markdown_table import print_table
from sperm_core.synthetic import random_smear
from spermflow.cli.main import execute
from tasks.results.published import published_rows
from tasks.storage.digests import file_digest
from tasks.storage.parquet import table_of
from tasks.store.layout import slide_path, table_path
from tasks.store.slides import all_slides
from tasks.store.store import Store, open_store
from tasks.store.tables import SCHEMAS, TABLES

N_PRESSES, PAUSE_MS = 60, 300

# Each time is taken at the first frame in which the page shows the change.
_TIME_A_PRESS = """async () => {
    const part = (id) => document.getElementById(id);
    const [card, seen] = [part("card").firstElementChild, part("seen").textContent];
    const began = performance.now();
    const until = async (isShown) => {
        do await new Promise(requestAnimationFrame); while (!isShown());
        return performance.now() - began;
    };
    document.dispatchEvent(new KeyboardEvent("keydown", { key: "a" }));
    return Promise.all([
        until(() => part("card").firstElementChild !== card),
        until(() => part("seen").textContent !== seen),
    ]);
}"""


def make_store(folder: Path, n_slides: int, n_sperm: int) -> Store:
    (image := folder / "model" / "f.jpg").parent.mkdir(parents=True)
    Image.fromarray(random_smear(0, 8, shape=FIELD, um_per_px=UM_PER_PX).image).save(image)
    run = ["run", image.parent, "--out", folder / "store", "--um-per-px", UM_PER_PX, "--direct"]
    assert execute(list(map(str, run))) == 0
    store = open_store(folder / "store")
    (model,) = all_slides(store)
    rows, random = published_rows(store, model), np.random.default_rng(0)

    fields, tables = [], {"slides": rows["slides"], "fields": [], "sperm": []}
    while sum(row["fully_assessed"] for row in tables["sperm"]) < n_sperm:
        named = {"field_id": f"f{len(fields)}"}
        copy = folder / f"f{len(fields)}.jpg"
        copy.write_bytes(image.read_bytes() + secrets.token_bytes(8))
        digest = file_digest(copy)
        changes = named | {"file": str(copy), "digest": digest}
        fields.append(model.fields[0].model_copy(update=changes))
        tables["fields"].append(rows["fields"][0] | named | {"image_sha256": digest})
        tables["sperm"] += [row | named | {"normality": random.random()} for row in rows["sperm"]]
    large = model.model_copy(update={"slide_id": "large", "fields": fields, "table_sizes": {}})
    publish_rows(store, large, {name: table_of(tables[name], SCHEMAS[name]) for name in TABLES})

    files = {table: store.read(table_path(table, store.key(model.slide_id))) for table in TABLES}
    for number in range(n_slides - 2):
        store.save(
            slide_path(store.key(f"s{number}")), model.model_copy(update={"slide_id": f"s{number}"})
        )
        for table, data in files.items():
            store.write(table_path(table, store.key(f"s{number}")), data)
    return store


def time_review(page: Page, store: Store) -> list[float]:
    """Give the seconds that the list and the slide take to open, and the waits in milliseconds."""
    command = [sys.executable, "-c", "from spermflow.cli.main import main; main()", "review"]
    command += [str(store.root), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url, opening = server.stdout.readline().split()[-1], []
            for path in ("?reader=A", f"review?slide={store.key('large')}"):
                began = time.perf_counter()
                page.goto(url + path)
                page.wait_for_selector("tbody, #card svg")
                opening.append(time.perf_counter() - began)
            waits, cpu_before_s = [], sum(psutil.Process(server.pid).cpu_times()[:2])
            for _ in range(N_PRESSES):
                page.wait_for_timeout(PAUSE_MS)
                waits.append(page.evaluate(_TIME_A_PRESS))
            cpu_s = sum(psutil.Process(server.pid).cpu_times()[:2]) - cpu_before_s
        finally:
            server.terminate()
    return [*opening, *np.percentile(waits, [50, 95], axis=0).T.ravel(), 1000 * cpu_s / N_PRESSES]


def main(n_slides: int, n_sperm: int) -> None:
    sizes = [(2, 2 * N_PRESSES), (n_slides, n_sperm)]
    with TemporaryDirectory() as folder:
        stores = [make_store(Path(folder, str(n)), *size) for n, size in enumerate(sizes)]
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            small, large = (time_review(page, store) for store in stores)
    names = ["first list of slides, s", "opening the slide, s"]
    for what in ("next sperm", "verdict saved and new figure"):
        names += [f"{what}, median, ms", f"{what}, 95th percentile, ms"]
    names.append("the server's CPU time for each press, ms")
    print_table(
        ["", *(f"{sperm:,} sperm, {slides:,} slides" for slides, sperm in sizes), "Ratio"],
        [
            [name, f"{a:.3g}", f"{b:.3g}", f"{b / a:.1f}"]
            for name, a, b in zip(names, small, large, strict=True)
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--slides", type=int, default=2000)
    parser.add_argument("--sperm", type=int, default=2000)
    arguments = parser.parse_args()
    main(arguments.slides, arguments.sperm)
