"""Kills `autotune study` with SIGKILL at random moments, and resumes it each time. The engine is the fake one.

    python benchmarks/kills.py [--runs 100] [--container]

The kills are spread over autotune's start-up, an engine's launch, a pass, a write to the database, and any moment.
After each, no process or container may be left, the database must be intact, and every result that was printed or
stored before must still be there, unchanged. A study that reaches its verdict is followed by a new one, and the last
one is run to its end. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import random
import re
import shutil
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from subprocess import Popen

import psutil

from common import conclude, harness, machine, positive  # isort: skip
import containers

from autotune.core.measurement import Measurement
from autotune.store.location import open_database
from autotune.store.store import stores_in

MOMENTS = ("start-up", "launch", "pass", "write", "any")
FAULTS = ("Orphans", "Results lost", "Databases damaged", "Failed resumes")
OPTIONS = ("--tune", "max-num-seqs=2,4,8", "--concurrency", "2,8", "--confirm", "2", "--relaunch")
ORPHAN_AFTER_S = 5
PRINTED = re.compile(r"^(Trial|Round) (\d+), .*?: ([\d,.]+) tokens/s", re.MULTILINE)


class Victim:
    """One study, through all its lives."""

    def __init__(self, folder: str, chance: random.Random, image: str | None) -> None:
        self._project, self._chance, self._image = harness.Project(folder), chance, image
        self._project.fake(startup_s=0.1)
        self._db, self._log = Path(folder, "autotune.db"), Path(folder, "output")
        self._project.env["PYTHONUNBUFFERED"] = "1"
        self.results: list[Measurement] = []
        self.cleanup_s = 0.0

    def start(self) -> Popen[str]:
        arguments = self._project.study_arguments(*OPTIONS)
        if self._image:
            folder, engine = self._project.folder, arguments.index("--vllm")
            mounts = ["-v", f"{folder}/tiny:/model", "-v", f"{folder}:{folder}", "-e", "FAKE_VLLM_CONFIG"]
            arguments[-3:] = ["docker", "run", *mounts, self._image, "/model"]
            del arguments[engine : engine + 2]
        with self._log.open("a") as log:
            return self._project.start(*arguments, stdout=log, stderr=log)

    def wait_for(self, moment: str, process: Popen[str]) -> None:
        """Returns at a random point of this kind, or when the study has ended."""
        project, chance = self._project, self._chance

        def changes(probe: Callable[[], object], times: int, every: float) -> None:
            for _ in range(times):
                before = probe()
                while probe() == before and process.poll() is None:
                    time.sleep(every)

        if moment == "launch":
            changes(lambda: len(project.events("launch")), 1, 0.01)
        elif moment == "pass":
            changes(lambda: len(project.events("request")), chance.randint(1, 8), 0.01)
        elif moment == "write":
            changes(self._written, chance.randint(1, 30), 0.0002)
        longest = {"start-up": 1.5, "launch": 0.25, "pass": 0.02, "write": 0, "any": 10 if self._image else 5}[moment]
        deadline = time.monotonic() + chance.uniform(0, longest)
        while time.monotonic() < deadline and process.poll() is None:
            time.sleep(0.001)

    def examine(self, status: int) -> Counter[str]:
        faults = Counter({"Orphans": self._orphans(), "Failed resumes": int(status not in (0, -9))})
        try:
            stored = self._stored()
        except Exception as error:
            print(f"The database cannot be read: {error!r}")
            return faults + Counter({"Databases damaged": 1})
        faults["Results lost"] = sum(result not in stored for result in self.results)
        speeds = [(_title(each), each.result.throughput) for each in stored if not each.failure]
        for kind, number, speed in PRINTED.findall(self._log.read_text()):
            title, shown = (kind, int(number)), float(speed.replace(",", ""))
            faults["Results lost"] += not any(title == name and abs(shown - value) <= 0.5 for name, value in speeds)
        self.results = stored
        if +faults:
            print(f"{dict(+faults)} after this output:\n{self._log.read_text()[-1500:]}")
        return faults

    def printed(self) -> int:
        return len(PRINTED.findall(self._log.read_text()))

    def _files(self) -> list[Path]:
        return [Path(f"{self._db}{suffix}") for suffix in ("", "-wal", "-journal")]

    def _written(self) -> list[int]:
        stamps = []
        for path in self._files():
            with contextlib.suppress(FileNotFoundError):
                stamps.append(path.stat().st_mtime_ns)
        return stamps

    def _stored(self) -> list[Measurement]:
        """Read from a copy, so that recovering the real file is left to the next run."""
        if not self._db.exists():
            return []
        with tempfile.TemporaryDirectory() as folder:
            copy, *_ = [shutil.copy(path, folder) for path in self._files() if path.exists()]
            with contextlib.closing(sqlite3.connect(copy)) as connection:
                if (found := connection.execute("PRAGMA integrity_check").fetchall()) != [("ok",)]:
                    raise ValueError(found)
            database = open_database(copy)
            studies = [store.load() for store in stores_in(database)]
        return [result for study in studies for result in (*study.trials, *study.checks)]

    def _orphans(self) -> int:
        began = time.monotonic()
        while ((left := self._processes()) or self._containers()) and time.monotonic() < began + ORPHAN_AFTER_S:
            time.sleep(0.01)
        self.cleanup_s = time.monotonic() - began
        for process in left:
            with contextlib.suppress(psutil.Error):
                print(f"Left behind: {process.cmdline()}")
                process.kill()
        return len(left) + len(self._containers())

    def _containers(self) -> list[str]:
        return (
            containers.docker("ps", "--all", "--quiet", f"--filter=ancestor={self._image}").split()
            if self._image
            else []
        )

    def _processes(self) -> list[psutil.Process]:
        """Everything that this study started runs in its folder, the watchdog too."""
        # In a container, an engine logs an id that is not the host's.
        found, engines = [], [] if self._image else self._project.living_engines()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid in engines or process.cwd() == str(self._project.folder.resolve()):
                    found.append(process)
        return found


def _title(result: Measurement) -> tuple[str, int]:
    return ("Trial", result.number) if result.purpose == "trial" else ("Round", result.round + 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=positive, default=100, help="kills")
    parser.add_argument("--container", action="store_true", help="run the engine in a real container")
    options, images = parser.parse_args(), containers.Images()
    try:
        return kill_often(options.runs, images.built() if options.container else None)
    finally:
        if options.container:
            images.remove()


def kill_often(runs: int, image: str | None) -> int:
    chance, start = random.Random(0), time.monotonic()
    print(machine() + "\n")
    kills, faults, totals, slowest = Counter(), Counter(), Counter(), 0.0
    while kills.total() < runs and not faults["Failed resumes"]:
        with tempfile.TemporaryDirectory() as folder:
            victim, status = Victim(folder, chance, image), -9
            while status == -9:
                process, moment = victim.start(), MOMENTS[kills.total() % len(MOMENTS)]
                try:
                    if kills.total() < runs:
                        victim.wait_for(moment, process)
                    else:
                        process.wait(600)
                finally:
                    process.kill()
                status = process.wait()
                kills[moment] += status == -9
                faults += victim.examine(status)
                slowest = max(slowest, victim.cleanup_s)
            totals.update(studies=int(status == 0), stored=len(victim.results), printed=victim.printed())
    print(f"{kills.total()} kills: " + ", ".join(f"{times} at {moment}" for moment, times in kills.items()) + ".")
    print("Studies that reached a verdict: {studies}. Results: {stored} stored, {printed} printed.".format_map(totals))
    print(f"Every process was gone within {slowest:.2f} s of a kill. It took {time.monotonic() - start:.0f} s.\n")
    for fault in FAULTS:
        print(f"{fault}: {faults[fault]}")
    return conclude(not faults.total() and totals["printed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
