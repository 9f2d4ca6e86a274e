//! One table in the database: making it, and the SQL that changes it.
//!
//! Rows whose types match go straight in by `COPY`. Others, and all keyed rows, are copied to a
//! temporary stage first. A keyed table has an undo table, which says for each change that is not
//! final what the row was before it. The stage and the undo table number their columns `c0`, `c1`, ….

use tokio_postgres::Client;
use weir_stream::{Digest, Table, TableKind};

use super::copy::{definition, wire_type};
use crate::fault::{Outcome, halt};
use crate::tables::{CURSOR, RESERVED, field_name};

/// PostgreSQL cuts longer names without a word.
const MAX_NAME_BYTES: usize = 63;

/// Shortens a long name, and keeps it apart from others with the same start.
pub fn fit(name: &str) -> String {
    if name.len() <= MAX_NAME_BYTES {
        return name.into();
    }
    let hash = const_hex::encode(&Digest::of([name.as_bytes()]).0[..6]);
    format!("{}_{hash}", &name[..name.floor_char_boundary(MAX_NAME_BYTES - 1 - hash.len())])
}

/// No column may have the name of one of the system's, even in quotes.
fn column_name(name: &str) -> String {
    match name.trim_start_matches('_') {
        "tableoid" | "xmin" | "cmin" | "xmax" | "cmax" | "ctid" => fit(&format!("_{name}")),
        _ => fit(&field_name(name, &[CURSOR])),
    }
}

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A table's name, and its undo table's, as SQL.
pub fn qualified(schema: &str, table: &str) -> (String, String) {
    let undo = fit(&format!("{RESERVED}_undo_{table}"));
    (format!("{}.{}", quote(schema), quote(table)), format!("{}.{}", quote(schema), quote(&undo)))
}

fn list<T>(items: impl IntoIterator<Item = T>, show: impl FnMut(T) -> String) -> String {
    items.into_iter().map(show).collect::<Vec<_>>().join(", ")
}

/// A column that the database has.
struct Attribute {
    name: String,
    /// With no modifier, so that a cast to it never cuts a value short.
    kind: String,
    is_text: bool,
    is_generated: bool,
    default: Option<String>,
}

async fn attributes(client: &Client, table: &str) -> Outcome<Vec<Attribute>> {
    let sql = "SELECT attname::text, format_type(atttypid, -1), typcategory = 'S',
            attgenerated <> '' OR attidentity <> '', pg_get_expr(adbin, adrelid)
        FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped ORDER BY attnum";
    let mut found = Vec::new();
    for row in client.query(sql, &[&table]).await? {
        found.push(Attribute {
            name: row.try_get(0)?,
            kind: row.try_get(1)?,
            is_text: row.try_get(2)?,
            is_generated: row.try_get(3)?,
            default: row.try_get(4)?,
        });
    }
    Ok(found)
}

/// Refuses a table that the user has not made ready for a sink, and says whether a sink wrote rows in it.
pub async fn has_sink_rows(client: &Client, table: &str) -> Outcome<bool> {
    if !attributes(client, table).await?.iter().any(|column| column.name == CURSOR && column.kind == "bigint") {
        halt!(
            "the table {table} exists, and has no bigint column {CURSOR}\n\
             help: to write into it, run: ALTER TABLE {table} ADD {CURSOR} bigint; or else pass --table OLD=NEW"
        );
    }
    let sql = format!("SELECT EXISTS (SELECT FROM {table} WHERE {CURSOR} IS NOT NULL)");
    Ok(client.query_one(&sql, &[]).await?.try_get(0)?)
}

/// One of the stream's columns, in the database.
struct Field {
    name: String,
    kind: String,
    /// Its value in the stage `s`, as `kind`.
    staged: String,
    is_converted: bool,
    is_key: bool,
}

pub struct Target {
    /// Takes the rows of a batch.
    pub copy: String,
    /// Moves the rows from the stage, if they went there.
    pub apply: String,
    table: String,
    /// For a keyed table.
    undo: Option<(String, Vec<Field>)>,
}

impl Target {
    /// Makes or extends all that the stream's table `number` needs.
    pub async fn prepare(
        client: &Client,
        (name, undo): (String, String),
        number: usize,
        table: &Table,
        is_created: bool,
    ) -> Outcome<Self> {
        let names: Vec<String> = table.columns.iter().map(|column| column_name(&column.name)).collect();
        let existing = make(client, &name, table, &names).await?;
        let mut fields = Vec::new();
        for (index, (column, name)) in table.columns.iter().zip(&names).enumerate() {
            let Some(found) = existing.iter().find(|found| found.name == *name) else { halt!("`{name}` is gone") };
            let staged = match wire_type(column).as_str() {
                "bytea" if found.is_text => format!("('0x' || encode(s.c{index}, 'hex'))::{}", found.kind),
                _ => format!("s.c{index}::{}", found.kind),
            };
            let (is_converted, is_key) = (wire_type(column) != found.kind, table.key.contains(&column.name));
            fields.push(Field { name: quote(name), kind: found.kind.clone(), staged, is_converted, is_key });
        }

        let stage = format!("pg_temp.{RESERVED}_stage_{number}");
        let typed = list(table.columns.iter().enumerate(), |(index, column)| format!("c{index} {}", wire_type(column)));
        let columns = list(&fields, |field| field.name.clone());
        let mut target = Self { copy: String::new(), apply: String::new(), table: name.clone(), undo: None };
        let direct = |columns: &str| format!("COPY {name} ({CURSOR}, {columns}) FROM STDIN (FORMAT binary)");
        let staged_columns = match table.kind() {
            TableKind::Json if is_created => return Ok(Self { copy: direct("data"), ..target }),
            TableKind::Append if fields.iter().all(|field| !field.is_converted) => {
                return Ok(Self { copy: direct(&columns), ..target });
            }
            TableKind::Json => {
                target.apply = populate(&name, &stage, &existing)?;
                "data jsonb".into()
            }
            TableKind::Append => {
                let values = list(&fields, |field| field.staged.clone());
                target.apply =
                    format!("INSERT INTO {name} ({CURSOR}, {columns}) SELECT {CURSOR}, {values} FROM {stage} s");
                typed
            }
            TableKind::Keyed => {
                make_undo(client, &undo, table, &fields).await?;
                target.apply = apply_keyed(&name, &stage, &undo, &fields);
                target.undo = Some((undo, fields));
                format!("{typed}, gone boolean, replaces_stored boolean, until bigint")
            }
        };
        target.copy = format!("COPY {stage} FROM STDIN (FORMAT binary)");
        // Applying the empty stage shows now whether the table can take rows at all.
        let make_stage = format!("CREATE TABLE {stage} ({CURSOR} bigint, {staged_columns}) ON COMMIT DELETE ROWS");
        client.batch_execute(&format!("{make_stage}; {}", target.apply)).await?;
        Ok(target)
    }

    /// Takes back the messages from `sequence` on.
    pub fn invalidate(&self, sequence: u64) -> String {
        let Some((undo, fields)) = &self.undo else {
            return format!("DELETE FROM {} WHERE {CURSOR} >= {sequence};", self.table);
        };
        let keys = list(keys(fields), |(index, _)| format!("c{index}"));
        let oldest = format!("SELECT DISTINCT ON ({keys}) * FROM {undo} WHERE at >= {sequence} ORDER BY {keys}, at");
        format!("{}; DELETE FROM {undo} WHERE at >= {sequence};", merge(&self.table, &oldest, fields))
    }

    /// Drops the undo data of messages that have become final.
    pub fn finalize(&self, sequences: &std::ops::Range<u64>) -> String {
        // The lower bound keeps the scan off rows that wait for a vacuum.
        let prune = |(undo, _): &(String, _)| {
            format!("DELETE FROM {undo} WHERE at >= {} AND at < {};", sequences.start, sequences.end)
        };
        self.undo.as_ref().map(prune).unwrap_or_default()
    }
}

/// Creates the table, or adds the columns that it lacks, and returns all that it then has.
async fn make(client: &Client, name: &str, table: &Table, names: &[String]) -> Outcome<Vec<Attribute>> {
    let existing = attributes(client, name).await?;
    let columns = table.columns.iter().zip(names);
    if existing.is_empty() {
        let mut parts = vec![format!("{CURSOR} bigint NOT NULL")];
        parts.extend(columns.map(|(column, name)| format!("{} {}", quote(name), definition(column, !column.nullable))));
        if table.kind() == TableKind::Json {
            parts.push("data jsonb NOT NULL".into());
        }
        if !table.key.is_empty() {
            let key = table.key.iter().filter_map(|name| table.column(name));
            parts.push(format!("PRIMARY KEY ({})", list(key, |(index, _)| quote(&names[index]))));
        }
        client.batch_execute(&format!("CREATE TABLE {name} ({})", parts.join(", "))).await?;
    } else {
        for (column, new) in columns.filter(|(_, name)| existing.iter().all(|found| found.name != **name)) {
            client
                .batch_execute(&format!("ALTER TABLE {name} ADD {} {}", quote(new), definition(column, false)))
                .await?;
        }
    }
    // A keyed table is undone by key, and an index here would slow each of its updates.
    let is_indexed =
        "SELECT EXISTS (SELECT FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
        WHERE indrelid = to_regclass($1) AND attname::text = $2 AND indpred IS NULL AND indisvalid)";
    if table.kind() != TableKind::Keyed
        && !client.query_one(is_indexed, &[&name, &CURSOR]).await?.try_get::<_, bool>(0)?
    {
        client.batch_execute(&format!("CREATE INDEX ON {name} ({CURSOR})")).await?;
    }
    attributes(client, name).await
}

async fn make_undo(client: &Client, undo: &str, table: &Table, fields: &[Field]) -> Outcome {
    let existing = attributes(client, undo).await?;
    let mut sql = match existing.is_empty() {
        true => format!("CREATE TABLE {undo} (at bigint, gone boolean, {CURSOR} bigint); CREATE INDEX ON {undo} (at);"),
        false => String::new(),
    };
    for (index, (column, Field { kind, .. })) in table.columns.iter().zip(fields).enumerate() {
        match existing.iter().find(|found| found.name == format!("c{index}")) {
            Some(found) if found.kind == *kind => {}
            // The user has changed the column's type.
            Some(_) => sql += &format!("ALTER TABLE {undo} ALTER c{index} TYPE {kind} USING c{index}::{kind};"),
            None if column.list => sql += &format!("ALTER TABLE {undo} ADD c{index} {kind} DEFAULT '{{}}';"),
            None => sql += &format!("ALTER TABLE {undo} ADD c{index} {kind};"),
        }
    }
    Ok(client.batch_execute(&sql).await?)
}

fn keys(fields: &[Field]) -> impl Iterator<Item = (usize, &Field)> {
    fields.iter().enumerate().filter(|(_, field)| field.is_key)
}

/// Joins the table `t` to the versions `v`.
fn same_key(fields: &[Field]) -> String {
    keys(fields).map(|(index, field)| format!("t.{} = v.c{index}", field.name)).collect::<Vec<_>>().join(" AND ")
}

/// Saves what the staged versions replace, and then applies the last of each key.
fn apply_keyed(table: &str, stage: &str, undo: &str, fields: &[Field]) -> String {
    let values = list(fields.iter().enumerate(), |(index, field)| format!("{} AS c{index}", field.staged));
    let versions = |filter: &str| format!("SELECT until, gone, {CURSOR}, {values} FROM {stage} s WHERE {filter}");
    let save =
        format!("INSERT INTO {undo} (at, gone, {CURSOR}, {})", list(0..fields.len(), |index| format!("c{index}")));
    let stored = list(fields.iter().enumerate(), |(index, field)| match field.is_key {
        true => format!("v.c{index}"),
        false => format!("t.{}", field.name),
    });
    format!(
        "{save} SELECT v.{CURSOR}, t.ctid IS NULL, t.{CURSOR}, {stored} FROM ({}) v LEFT JOIN {table} t ON {};
        {save} {}; {}",
        versions("replaces_stored"),
        same_key(fields),
        versions("until IS NOT NULL"),
        merge(table, &versions("until IS NULL"), fields),
    )
}

/// Makes the table agree with a query that gives at most one version a key.
fn merge(table: &str, versions: &str, fields: &[Field]) -> String {
    let columns = list(fields, |field| field.name.clone());
    let values = list(0..fields.len(), |index| format!("c{index}"));
    let key = list(keys(fields), |(_, field)| field.name.clone());
    let others = fields.iter().filter(|field| !field.is_key).map(|field| &*field.name).chain([CURSOR]);
    format!(
        "DELETE FROM {table} t USING ({versions}) v WHERE v.gone AND {};
        INSERT INTO {table} ({CURSOR}, {columns}) SELECT {CURSOR}, {values} FROM ({versions}) v WHERE NOT gone
        ON CONFLICT ({key}) DO UPDATE SET {}",
        same_key(fields),
        list(others, |name| format!("{name} = excluded.{name}")),
    )
}

/// Spreads staged JSON objects over the columns of the user's table.
fn populate(table: &str, stage: &str, existing: &[Attribute]) -> Outcome<String> {
    let columns: Vec<_> = existing.iter().filter(|column| column.name != CURSOR && !column.is_generated).collect();
    if columns.is_empty() {
        halt!("the table {table} has no column to write\nhelp: add a column for each key of the JSON objects");
    }
    let values = list(&columns, |column| {
        let mut value = format!("r.{}", quote(&column.name));
        if column.kind == "bytea" {
            // PostgreSQL reads `0x12` as those four characters.
            let hex = format!("substr(encode({value}, 'escape'), 3)");
            value = format!("CASE WHEN substr({value}, 1, 2) = '0x' THEN decode({hex}, 'hex') ELSE {value} END");
        }
        column.default.as_ref().map_or(value.clone(), |default| format!("coalesce({value}, {default})"))
    });
    Ok(format!(
        "INSERT INTO {table} ({CURSOR}, {}) SELECT s.{CURSOR}, {values}
        FROM {stage} s, json_populate_recordset(NULL::{table}, json_build_array(s.data - '{CURSOR}')) r",
        list(&columns, |column| quote(&column.name)),
    ))
}
