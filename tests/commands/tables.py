"""Reads what `compare` prints."""


def rows_of(output):
    """Each row of the table, by the names of the columns."""
    lines = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("| ")]
    cells = [[cell.strip() for cell in line] for line in lines]
    return [dict(zip(cells[0], row, strict=True)) for row in cells[1:]]
