"""A workload's record as text, and the file that keeps the records."""

import fcntl
import json
from pathlib import Path


def describe_machine(machine: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    gpu = f"{machine['gpu']}; " if "gpu" in machine else ""
    return f"{gpu}{machine['cpu']}, {machine['vector_bits']}-bit vectors\n{versions}"


def _duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def _megabytes(n_bytes: int | None) -> str:
    return "-" if n_bytes is None else f"{n_bytes / 1e6:.1f}"


def describe(record: dict) -> str:
    contenders = record["contenders"]
    ours = next(iter(contenders.values()))
    lines = [
        f"{record['title']}, {record['size']:,} elements",
        f"  {'':30}{'call':>10}{'ns/element':>15}{'x ours':>9}{'peak MB':>9}  compile",
    ]
    for name, row in contenders.items():
        peak = _megabytes(row["peak_bytes"])
        warm = f", {row['warm_compile_seconds']:.1f} s warm" if row is ours else ""
        lines.append(
            f"  {name:30}{_duration(row['seconds']):>10}"
            f"{row['seconds'] / record['size'] * 1e9:15,.3f}{row['seconds'] / ours['seconds']:9.2f}"
            f"{peak:>9}  {row['cold_compile_seconds']:.1f} s cold{warm}"
        )
    if "kernel_seconds" in ours:
        times = (f"{name} {_duration(row['kernel_seconds'])}" for name, row in contenders.items())
        lines.append(f"  in the GPU's kernels and copies: {'; '.join(times)}")
    floor = record["floor"]
    lines.append(
        f"  floor, by {floor['bound']}: {_duration(floor['seconds'])}; ours takes "
        f"{ours['seconds'] / floor['seconds']:,.1f} times that"
    )
    if tenfold := record.get("tenfold"):
        lines.append(
            f"  at {tenfold['size']:,} elements ours takes {tenfold['time_ratio']:.1f} times as "
            f"long, and {_megabytes(tenfold['peak_bytes'])} MB"
        )
    if sizes := list(ours.get("seconds_by_size", ())):
        lines.append(f"  {'a call, by elements':30}{''.join(f'{size:>11,}' for size in sizes)}")
        for name, row in contenders.items():
            if by_size := row.get("seconds_by_size"):
                cells = [_duration(by_size[size]) if size in by_size else "-" for size in sizes]
                lines.append(f"  {name:30}{''.join(f'{cell:>11}' for cell in cells)}")
    return "\n".join(lines)


def store(path: Path, name: str, record: dict) -> None:
    """Replace the record of `name` in the JSON file `path`, and keep the others."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Several processes may fill one file.
        file.seek(0)
        text = json.dumps(json.loads(file.read() or "{}") | {name: record}, indent=1)
        file.truncate(0)
        file.write(text + "\n")
