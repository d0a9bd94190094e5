"""Steady flow along a strip of aquifer between two rivers, today and with a planned well."""

from pathlib import Path

CELL_COUNT = 40
SPACING = 50.0
WELL_INDEX = 24

lines = [line.split() for line in Path("aquifer.in").read_text().splitlines()]
(west, east), zones, (recharge,), (pumping,) = ([float(token) for token in line[1:]] for line in lines)
resistance = [SPACING / zones[len(zones) * link // CELL_COUNT] for link in range(CELL_COUNT)]


def solve_flow(well_rate):
    """Return the heads and the flow into the western river, for a well with the rate `well_rate`."""
    inflows = [recharge * SPACING * link + well_rate * (link >= WELL_INDEX) for link in range(CELL_COUNT)]
    flow = (east - west + sum(r * g for r, g in zip(resistance, inflows, strict=True))) / sum(resistance)
    heads = [west]
    for r, g in zip(resistance, inflows, strict=True):
        heads.append(heads[-1] + r * (flow - g))
    return heads, flow


with Path("aquifer.lst").open("w") as listing:
    for title, well_rate in (("TODAY", 0.0), ("WITH THE WELL", pumping)):
        heads, flow = solve_flow(well_rate)
        print(f"{title}\n  DISTANCE        HEAD", file=listing)
        for node in range(4, CELL_COUNT, 4):
            print(f"{node * SPACING:10.0f}{heads[node]:14.8f}", file=listing)
        print(f"  FLOW TO THE WESTERN RIVER = {flow:.8f}\n", file=listing)
