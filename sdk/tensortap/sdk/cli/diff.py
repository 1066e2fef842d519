from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from tensortap.sdk.cli.output import JsonOption, console, one_line, print_json, print_table

if TYPE_CHECKING:
    from tensortap.trials.diff import Diff

_EXIT_CODES = {"same": 0, "different": 1, "incomparable": 2}


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A trial's folder or s3:// path.")],
    b: Annotated[str | None, typer.Argument(metavar="[B]", help="Another. Default: A's other workers.")] = None,
    rtol: Annotated[float, typer.Option(help="The relative tolerance, as a share of the larger number.")] = 0.0,
    atol: Annotated[float, typer.Option(help="The absolute tolerance, added to the relative one.")] = 0.0,
    worker_a: Annotated[str | None, typer.Option(help="Only this worker of A, by name or rank.")] = None,
    worker_b: Annotated[str | None, typer.Option(help="Only this worker of B, by name or rank.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="Leave out tensors that match this regex.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Find the first step and tensor at which two runs differ. Exits with 1 if they differ, 2 if it cannot tell."""
    from tensortap.trials import diff as compare

    with console(stderr=True).status("Comparing"):
        result = compare(a, b, rtol=rtol, atol=atol, worker_a=worker_a, worker_b=worker_b, ignore=ignore or ())
    if as_json:
        print_json(result.to_json())
    else:
        _print(result)
    if as_json and result.verdict == "incomparable":
        console(stderr=True).print(f"tensortap: {one_line(result.summary)}", soft_wrap=True)
    raise typer.Exit(_EXIT_CODES[result.verdict])


def _print(result: Diff) -> None:
    from tensortap.trials.diff.display import sections

    screen = console()
    for number, section in enumerate(sections(result)):
        if number:
            screen.print()
        if section.heading:
            screen.print(one_line(section.heading), style="bold")
        if section.rows:
            print_table(section.headers, [list(map(one_line, row)) for row in section.rows])
        for sentence in section.sentences:
            screen.print(one_line(sentence))
