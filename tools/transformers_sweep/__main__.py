"""`python -m tools.transformers_sweep`. docs/development.md describes it."""

import collections
import json
import multiprocessing
import os
import resource
import signal
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # some default configs name a checkpoint

import torch  # noqa: E402
import transformers  # noqa: E402
from rich.console import Console  # noqa: E402
from rich.table import Table  # noqa: E402

from tools.transformers_sweep.compare import compare, model_types  # noqa: E402

VERDICTS = (
    "matches",
    "no DeviceCache",
    "refused",
    "never calls",
    "not built",
    "wrong",
    "crashed",
    "timed out",
)
FAILURES = VERDICTS[-3:]
MEMORY = 6 << 30  # of one process
CPU_SECONDS = 240  # for one architecture

Row = dict[str, Any]


class Expired(BaseException):
    """No `Exception`, so that it is not taken for a model's own."""


def start_worker() -> None:
    def expire(*_: Any) -> None:
        raise Expired

    os.environ.setdefault("LP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, expire)


def compare_in_time(model_type: str) -> list[Row]:
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        rows = compare(model_type)
    except Expired:
        rows = [{"type": model_type, "class": "", "kind": "encoder or other", "verdict": "timed out"}]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return [row | {"seconds": round(time.process_time() - start, 1)} for row in rows]


def describe(row: Row) -> str:
    notes = [f"{step}: {result}" for step, result in row.get("steps", {}).items() if result.startswith(row["verdict"])]
    note = "" if row["verdict"] == "matches" else row.get("why", notes[0] if notes else "")
    return f"{row['type']:28} {row['class']:44} {row['verdict']:15} {note}".rstrip()


def summarize(rows: list[Row]) -> Table:
    counts = collections.Counter((row["verdict"], kind) for row in rows for kind in (row["kind"], "all"))
    kinds = [*sorted({row["kind"] for row in rows}), "all"]
    table = Table("", *kinds, title=f"Model classes of Transformers {transformers.__version__}")
    for verdict in VERDICTS:
        table.add_row(verdict, *(str(counts[verdict, kind]) for kind in kinds))
    return table


def main(
    types: Annotated[list[str] | None, typer.Argument(help="Model types, such as llama. By default all.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes.")] = 1,
    out: Annotated[Path | None, typer.Option(help="A file for one JSON line per model class.")] = None,
    resume: Annotated[
        bool, typer.Option(help="Keep what --out holds, and run only the rest and the failures.")
    ] = False,
) -> None:
    """Compare attn_implementation="vkattn" with "eager". Exits with 1 on a wrong result or an unexplained error."""
    known = model_types()
    if unknown := sorted(set(types or ()) - set(known)):
        raise typer.BadParameter(f"Transformers has no model of type {', '.join(unknown)}")
    if resume and out is None:
        raise typer.BadParameter("--resume needs --out")
    rows = list(map(json.loads, out.read_text().splitlines())) if resume and out.exists() else []
    done = {row["type"] for row in rows} - {row["type"] for row in rows if row["verdict"] in FAILURES}
    waiting = [name for name in dict.fromkeys(types or known) if name not in done]
    rows = [row for row in rows if row["type"] not in waiting]
    with (
        open(out or os.devnull, "w") as file,
        ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), start_worker) as pool,
    ):
        file.writelines(json.dumps(row) + "\n" for row in rows)
        file.flush()
        for new in pool.map(compare_in_time, waiting):
            rows += new
            file.writelines(json.dumps(row) + "\n" for row in new)
            file.flush()
            for row in new:
                print(describe(row), flush=True)
    Console(width=120).print(summarize(rows))
    raise typer.Exit(int(any(row["verdict"] in FAILURES for row in rows)))


if __name__ == "__main__":
    typer.run(main)
