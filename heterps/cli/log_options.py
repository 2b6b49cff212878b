"""The options that say how click logs are written. Each overrules a guess."""

from typing import Annotated

from typer import Option

FormatName = Annotated[
    str | None,
    Option(
        "--format",
        help="csv, tsv, criteo, avazu, movielens, parquet, arrow, jsonl, libsvm, libfm, libffm, "
        "multislot, slot:value or key:slot; else it is told from the content.",
    ),
]
Columns = Annotated[
    str | None,
    Option(metavar="A,B,...", help="Names for a file with no header, or for MultiSlot's slots."),
]
Accepted = Annotated[
    list[str] | None,
    Option(
        "--accept-changed", metavar="COL", help="Read COL even if its ids have changed their form."
    ),
]
Decimal = Annotated[
    str | None, Option(help="The decimal mark, where 1,234 is in doubt: point or comma.")
]
Encoding = Annotated[
    str | None, Option(help="That of text which is not UTF-8, UTF-16 or Windows-1252, as in gbk.")
]
