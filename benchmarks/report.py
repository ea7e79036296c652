"""Printing results as Markdown, the way docs/reference/performance.md holds them."""

missed = []


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in header, ["---"] * len(header), *rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def target(claim, measured, holds):
    print(f"- {'met' if holds else 'MISSED'}: {claim} ({measured})", flush=True)
    if not holds:
        missed.append(claim)
