"""The table of the timed cases. Each figure is of one run."""

from conversation import Part
from pool import PoolTrial
from process import Hit
from trial import Trial

Row = tuple[str, ...]

HEADER = (
    *("model", "tokens", "from", "restore ms", "bookkeeping ms", "transfer ms", "GB/s"),
    *("prefill ms", "restored ms", "warm slot ms"),
)


def row(trial: Trial, source: str, *figures: float | None) -> Row:
    cells = ["" if figure is None else f"{figure:.1f}" for figure in figures]
    filled = (trial.case.model, str(trial.prefix_tokens), source, *cells)
    return filled + ("",) * (len(HEADER) - len(filled))


def restore_figures(hit: Hit) -> tuple[float | None, ...]:
    transfer = hit.milliseconds - hit.bookkeeping
    # The log has tenths of a millisecond.
    speed = hit.size / transfer / 1e6 if transfer > 0 else None
    return hit.milliseconds, hit.bookkeeping, transfer, speed


def of_trial(trial: Trial) -> list[Row]:
    [hit] = trial.second.hits()
    first_tokens = (
        trial.stock.milliseconds(Part.PROMPT),
        trial.second.milliseconds(Part.PROMPT, Part.QUESTION),
        trial.stock.milliseconds(Part.QUESTION),
    )
    loads = [
        row(trial, "stock set_data", load.milliseconds) for load in trial.stock.of(Part.RELOAD)
    ]
    return [*loads, row(trial, hit.source, *restore_figures(hit), *first_tokens)]


def of_pool(done: PoolTrial) -> list[Row]:
    first, again = done.process.hits()
    first_token = done.process.milliseconds(Part.PROMPT_AGAIN, Part.QUESTION)
    return [
        row(done.trial, done.tier, *restore_figures(first)),
        row(done.trial, f"{done.tier} again", *restore_figures(again), None, first_token),
    ]


def print_table(header: Row, rows: list[Row]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for cells in [header, tuple("-" * width for width in widths), *rows]:
        print("|", " | ".join(map(str.rjust, cells, widths)), "|")
