"""The module's three exports."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from importlib.util import module_from_spec, spec_from_file_location
from typing import ParamSpec, TypeVar

from componentize_py_types import Err
from wit_world.imports import types

from .batch import PLACE, Batch, Item, Reorg
from .kinds import public_name
from .plugin import Chain, Input, Output, Params, Plugin, Rows
from .table import EPOCH, MICROSECOND, Change, JsonTable, Row, Table, to_json
from .wire import SMALL, varint, with_length

P = ParamSpec("P")
T = TypeVar("T")

PAYLOAD_TYPE = "sf.ethereum.type.v2.Block"
# Where the build mounts the script's folder.
USER_FOLDER = "/0/"
PLAIN = JsonTable("rows")


def report(error: BaseException) -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [f"{file.removeprefix(USER_FOLDER)}:{line}" for file, line in frames if file.startswith(USER_FOLDER)]
    return "\n  at ".join([f"{type(error).__name__}: {error}", *reversed(places[-16:])]) + PLACE.describe()


def guarded(export: Callable[P, T]) -> Callable[P, T]:
    @wraps(export)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return export(*args, **kwargs)
        except Err:
            raise
        except BaseException as error:
            raise Err(report(error)) from None
        finally:
            sys.stdout.flush()
            sys.stderr.flush()

    return call


def encode(output: Output, tables: Sequence[Table], field: str) -> bytes:
    numbers = {table: b"\x08" + varint(position) + b"\x10" for position, table in enumerate(tables)}
    records: list[bytes] = []
    for item in output or ():
        try:
            if isinstance(item, Row):
                table = item._table
                op, row = table.op, table.write(table.columns, item.__dict__)
            elif isinstance(item, Change) or (isinstance(item, Mapping) and PLAIN._table in numbers):
                change = item if isinstance(item, Change) else PLAIN.row(item)
                table, op, row = change.table, change.op, change.row
            else:
                raise TypeError(f"expected a row of one of the plugin's `{field}`, not {item!r}")
            if table not in numbers:
                raise TypeError(f"table `{table.name}` is not among the plugin's `{field}`")
        except TypeError as error:
            # Raised again inside a generator, the error gets the line that yielded the row.
            if throw := getattr(output, "throw", None):
                throw(error)
            raise
        records += b"\x0a", with_length(numbers[table] + SMALL[op] + b"\x1a" + with_length(row))
    return b"".join(records)


def describe_table(table: Table) -> types.Table:
    columns = [
        types.Column(public_name(column.field), types.ColumnType[column.codec.kind], column.is_list, column.nullable)
        for column in table.columns
    ]
    return types.Table(table.name, types.TableKind[table.kind], columns, [public_name(field) for field in table.key])


def describe_input(name: str, source: Input, params: Params) -> types.Input:
    if isinstance(source, Rows):
        return types.Input(name, types.InputKind_Rows([describe_table(table) for table in source.tables]))
    chain = source if isinstance(source, Chain) else source(params)
    return types.Input(name, types.InputKind_Chain(types.ChainInput(PAYLOAD_TYPE, to_json(chain).decode())))


def load(path: str) -> Plugin:
    spec = spec_from_file_location("weir_script", path)
    if not spec or not spec.loader:
        raise ImportError(f"cannot read {path}")
    script = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(script)
    plugin = getattr(script, "plugin", None)
    if not isinstance(plugin, Plugin):
        raise TypeError("the script must set `plugin = weir.Plugin(inputs=…, transform=…)`")
    return plugin


def exports_of(path: str, default_name: str) -> type:
    """Runs the script, at build time, and returns the class that componentize-py exports."""
    try:
        plugin = load(path)
    except Exception as error:
        # The build picks this out of the tool's long output.
        raise SystemExit(f"<weir>{report(error)}</weir>") from None
    inputs = [(name, source.tables if isinstance(source, Rows) else []) for name, source in plugin.inputs.items()]
    tables = [table._table for table in plugin.tables or [PLAIN]]
    notices = [table._table for table in plugin.notices]

    class Exports:
        @guarded
        def describe(self, params: list[tuple[str, str]]) -> types.Manifest:
            for name, _ in params:
                if name not in plugin.params:
                    raise Err(
                        f"there is no param `{name}`\nhelp: this plugin takes {', '.join(plugin.params) or 'none'}"
                    )
            if bool(plugin.invalidate) != bool(notices):
                raise Err("`invalidate` and `notices` only work together")
            return types.Manifest(
                name=plugin.name or default_name,
                version=plugin.version,
                inputs=[describe_input(name, source, dict(params)) for name, source in plugin.inputs.items()],
                start_block=plugin.start_block,
                tables=[describe_table(table) for table in tables],
                notices=[describe_table(table) for table in notices],
                state_version=plugin.state_version,
                # componentize-py does not free what a call returns, so a reused instance would grow without end.
                reuse_instance=False,
                uses_eth_call=plugin.uses_eth_call,
            )

        @guarded
        def process(self, batch: types.Batch) -> bytes:
            items = [Item(*inputs[item.input], item.sequence, item.data) for item in batch.items]
            number = batch.block.number if batch.block else None
            step = Batch(items, dict(inputs), number, EPOCH + batch.time * MICROSECOND)
            return encode(plugin.transform(step), tables, "tables")

        @guarded
        def invalidate(self, event: types.Invalidation) -> bytes:
            items = [Item(default_name, tables, voided.sequence, voided.records) for voided in event.voided]
            kept = event.kept.number if event.kept else None
            reorg = Reorg(items, {default_name: tables}, inputs[event.input][0], event.sequence, kept)
            return encode(plugin.invalidate(reorg) if plugin.invalidate else None, notices, "notices")

    return Exports
