"""`ortgdn bench` without --model."""

import re
from collections.abc import Sequence

from rich.table import Table

from ortgdn.bench import accuracy, ops
from ortgdn.bench.workloads import KEY_HEADS, Size
from ortgdn.cli.bench.records import print_records
from ortgdn.cli.output import err, out, print_json
from ortgdn.errors import OrtgdnError
from ortgdn.export.options import Dtype, ExportOptions
from ortgdn.runtime import Device


def bench_ops(
    device: Device,
    work: Sequence[str] | None,
    shape: Sequence[str] | None,
    value_heads: int,
    dtype: Dtype | None,
    threads: int,
    errors: bool,
    as_json: bool,
) -> None:
    if value_heads % KEY_HEADS:
        raise OrtgdnError(
            f"--value-heads must be a multiple of the 16 key heads, not {value_heads}"
        )
    if device == "cpu" and dtype not in (None, "fp32"):
        raise OrtgdnError("stock ONNX Runtime's CPU kernels need --dtype fp32")
    element = ExportOptions.resolve({"device": device, "dtype": dtype}).element_type
    shapes = [_shape(text) for text in shape or ()]
    if errors:
        if len(shapes) > 1:
            raise OrtgdnError("--errors takes one --shape")
        batch, tokens, _ = shapes[0] if shapes else (1, 512, 0)
        with err.status("computing in float64"):
            found = list(
                accuracy.measure_errors(Size(batch, tokens, 0, value_heads, element), device)
            )
        print_records(device, {"errors": found}, as_json, ".1e")
        return

    rows = []
    with err.status("timing") as status:
        for row in ops.time_ops(
            device,
            works=[name for name in ops.WORKS if not work or name in work],
            shapes=shapes,
            value_heads=value_heads,
            dtype=element,
            threads=threads,
        ):
            rows.append(row)
            status.update(f"timed {row.work} at {row.batch}x{row.tokens}")
    if as_json:
        print_json({"device": device, "rows": rows})
    else:
        _print_ops(rows)


def _shape(text: str) -> tuple[int, int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)(?:c([0-8]))?", text)
    if not match:
        raise OrtgdnError(f"--shape {text} is not like 1x2048, or 8x8c7 to capture 7 tokens")
    return int(match[1]), int(match[2]), int(match[3] or 0)


def _print_ops(rows: Sequence[ops.Row]) -> None:
    for work in dict.fromkeys(row.work for row in rows):
        own = [row for row in rows if row.work == work]
        names = list(dict.fromkeys(name for row in own for name in row.microseconds))
        table = Table("shape", title=f"{work}: microseconds", title_justify="left")
        for name in [*names, "speed-up"]:
            table.add_column(name, justify="right")
        for row in own:
            times = row.microseconds
            stock = [time for name, time in times.items() if name.startswith("stock")]
            table.add_row(
                f"{row.batch}x{row.tokens}" + (f"c{row.capture}" if row.capture else ""),
                *(f"{times[name]:.1f}" if name in times else "" for name in names),
                f"{min(stock) / times[ops.OURS]:.1f}x" if stock else "",
            )
        out.print(table)
