"""Usage as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from dstackd.usage.metering import Amounts
from dstackd.usage.reports import Grouping, Row

# Where the list separator is a semicolon or a tab, a spreadsheet starts a cell there too.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def as_csv(group_by: Sequence[Grouping], rows: Iterable[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*group_by, *Amounts._fields])
    for labels, amounts in rows:
        cells = [_FORMULA.sub(r"\1'", labels[grouping] or "") for grouping in group_by]
        writer.writerow([*cells, *(f"{amount:.4f}" for amount in amounts)])
    return text.getvalue()
