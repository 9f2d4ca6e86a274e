use std::process::Command;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use weir_sinks::SinkOptions;
use weir_stream::{Table, TableKind};
use weir_tests::sinks::{Postgres, Proxy, Verdict, block_on};
use weir_tests::{assert_has, succeed, wait_for};

use crate::feed::{Feed, I256_MIN, Live, U256_MAX, bigint_min, every_type, extremes, plain, refusal, table};
use crate::simulation::{self, tables};

const DB: &str = "postgres";

fn through(proxy: &Proxy) -> String {
    format!("postgres://postgres@127.0.0.1:{}/{DB}", proxy.port)
}

#[test]
fn q1_text_that_postgres_cannot_hold_is_replaced_and_counted() {
    let Some(server) = Postgres::start() else { return };
    let names = table("names", TableKind::Keyed, &["name"], &["name:text", "json:json", "bytes:bytes"]);
    let mut feed = Feed::new(vec![names, Table::json("docs")]);
    feed.block(&[
        "names=a\u{fffd}|1|00",
        "names=a\0|[\"\\u0000\",\"\\\\u0000\",\"\\ud83d\\ude00\"]|00ff00",
        r#"docs+{"half\ud800": "\udc00"}"#,
    ]);
    let cx = feed.sink(&server.url(DB));
    feed.drain(&cx);
    assert_eq!(server.sql(DB, "SELECT name, json, bytes FROM names"), r#"a�|["�", "\\u0000", "😀"]|\x00ff00"#);
    assert_eq!(server.sql(DB, "SELECT data FROM docs"), r#"{"half�": "�"}"#);
    assert_eq!(cx.activity.report().detail["replaced_text"], 3);
}

#[test]
fn q2_extreme_values_are_exact_also_after_an_undo() {
    let Some(server) = Postgres::start() else { return };
    let mut feed = Feed::new(vec![every_type()]);
    let cx = feed.sink(&server.url(DB));
    let (most, big, address) = (u64::MAX, bigint_min(), "ab".repeat(20));
    let expected = format!(
        "0|1|t|-2147483648|-9223372036854775808|{most}|0.1|{U256_MAX}|{I256_MIN}|{big}|héllo|\\x00ff|\\x{address}\
         |2023-11-14 22:13:20.000001+00|{{\"n\": {U256_MAX}}}|{{{most},9223372036854775808,0}}|{{{U256_MAX},10000}}|{{{I256_MIN},-1}}|"
    );
    feed.block(&[extremes(1)]);
    feed.drain(&cx);
    assert_eq!(server.sql(DB, "TABLE every"), expected);
    feed.block(&[plain(1)]);
    feed.drain(&cx);
    assert_eq!(server.sql(DB, "SELECT u256, big, u256s, time FROM every"), "0|0|{}|1970-01-01 00:00:00+00");
    feed.fork(1);
    feed.drain(&cx);
    assert_eq!(server.sql(DB, "TABLE every"), expected);
    let types = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute
        WHERE attrelid = 'every'::regclass AND attname IN ('u256', 'address', 'time') ORDER BY attnum";
    assert_eq!(server.sql(DB, types), "numeric(78,0)\nbytea\ntimestamp with time zone");
}

#[test]
fn q2_numbers_of_every_length_equal_their_decimal_text() {
    let Some(server) = Postgres::start() else { return };
    let mut feed = Feed::new(vec![table("n", TableKind::Append, &[], &["number:bigint", "text:text"])]);
    let numbers = (0..153).flat_map(|zeros| [format!("1{}", "0".repeat(zeros)), format!("-9{}", "9".repeat(zeros))]);
    feed.block(&numbers.map(|number| format!("n+{number}|{number}")).collect::<Vec<_>>());
    feed.drain(&feed.sink(&server.url(DB)));
    assert_eq!(server.sql(DB, "SELECT count(*) FROM n WHERE number::text = text"), "306");
}

#[test]
fn q3_a_block_of_ten_thousand_wide_rows_is_one_transaction() {
    let Some(server) = Postgres::start() else { return };
    let columns = ["a:u32", "b:u64", "c:u256", "d:text", "e:i64", "f:i32", "g:f64", "h:bigint"];
    let mut feed = Feed::new(vec![table("wide", TableKind::Append, &["a"], &columns)]);
    feed.block(&(0..10_000).map(|n| format!("wide+{}", vec![n.to_string(); 8].join("|"))).collect::<Vec<_>>());
    feed.drain(&feed.sink(&server.url(DB)));
    let same = "SELECT count(*), sum(h) FROM wide WHERE xmin = (SELECT xmin FROM _weir_sinks)";
    assert_eq!(server.sql(DB, same), "10000|49995000");
}

#[test]
fn q4_names_are_quoted_and_long_ones_stay_apart() {
    let Some(server) = Postgres::start() else { return };
    let long = |end: &str| format!("{}{end}", "é".repeat(40));
    let (one, two) = (format!("{}:i64", long("1")), format!("{}:i64", long("2")));
    let columns =
        ["from:i64", "say \"hi\"; DROP TABLE x':i64", "_cursor:i64", "gone:i64", &one, &two, "xmin:i64?", "_xmin:i64?"];
    let mut feed = Feed::new(["a", "b"].map(|end| table(&long(end), TableKind::Keyed, &["from"], &columns)).into());
    let cx = feed.sink_with(&server.url(DB), SinkOptions { db_schema: Some("My \"App".into()), ..Default::default() });
    feed.block(&[long("a=1|2|3|4|5|6"), long("b=1|7|7|7|7|7")]);
    feed.block(&[long("a-1"), long("b=1|0|0|0|0|0")]);
    feed.drain(&cx);
    feed.fork(1);
    feed.drain(&cx);
    let names =
        server.sql(DB, "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE tablename LIKE 'é%'");
    let mut rows: Vec<String> = names.lines().map(|name| server.sql(DB, &format!("TABLE {name}"))).collect();
    rows.sort();
    assert_eq!(rows, ["0|1|2|3|4|5|6||", "0|1|7|7|7|7|7||"]);
    assert!(names.starts_with(r#""My ""App"."#), "{names}");
}

#[test]
fn q5_undo_restores_earlier_rows_without_scanning_millions() {
    let Some(server) = Postgres::start() else { return };
    let mut feed = Feed::new(tables());
    let cx = feed.sink(&server.url(DB));
    feed.block(&["kv=1|1", "log+1|1"]);
    feed.finalize(1);
    feed.drain(&cx);
    server.sql(
        DB,
        "ALTER TABLE kv SET (autovacuum_enabled = off); ALTER TABLE log SET (autovacuum_enabled = off);
        INSERT INTO kv SELECT 0, n, n FROM generate_series(10, 2000000) n;
        INSERT INTO log SELECT 0, n, n FROM generate_series(10, 200000) n",
    );
    feed.block(&["kv=2|1", "kv=2|2", "kv-2", "kv=2|3", "kv=1|2", "log+2|2"]);
    feed.block(&["kv-2", "kv=3|1", "kv-1", "log+3|3"]);
    feed.block(&["kv=2|4", "kv=10|0", "kv-11"]);
    feed.drain(&cx);
    let rows = || server.sql(DB, "SELECT key, value FROM kv WHERE key < 12 ORDER BY key");
    assert_eq!(rows(), "2|4\n3|1\n10|0");
    feed.fork(2);
    feed.drain(&cx);
    assert_eq!(rows(), "1|2\n2|3\n10|10\n11|11");

    // A connection reports its counts when it ends.
    let counts = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables WHERE relname IN ('kv', 'log')
        HAVING sum(n_tup_del) FILTER (WHERE relname = 'log') = 1";
    let read: u64 = wait_for("the statistics", || server.sql(DB, counts).parse().ok());
    assert!(read < 100, "{read} rows were read");
    assert_eq!(server.sql(DB, "SELECT count(*) FROM _weir_undo_kv"), "2");
    feed.finalize(2);
    feed.drain(&cx);
    assert_eq!(server.sql(DB, "SELECT count(*) FROM _weir_undo_kv"), "0");
}

#[test]
fn q5_q6_forks_and_crashes_at_any_point_equal_one_by_one_application() {
    let Some(server) = Postgres::start() else { return };
    let proxy = Proxy::start(server.port);
    let is_write =
        |bytes: &[u8]| ["COMMIT", "PGCOPY", "DELETE"].iter().any(|word| String::from_utf8_lossy(bytes).contains(word));
    simulation::run(&through(&proxy), &proxy, (is_write, 7), |table| {
        server.sql(DB, &format!("SELECT key, value, _cursor FROM {table} ORDER BY key, value"))
    });
}

#[test]
fn q6_a_commit_whose_reply_is_lost_is_not_doubled() {
    let Some(server) = Postgres::start() else { return };
    let (proxy, mut feed) = (Proxy::start(server.port), Feed::new(tables()));
    let sink = Live::start(&feed.sink(&through(&proxy)));
    feed.block(&["log+1|1"]);
    sink.wait_for_block(1);
    let mut is_lost = false;
    proxy.rule(move |bytes| match bytes.ends_with(b"COMMIT\0") && !std::mem::replace(&mut is_lost, true) {
        true => Verdict::LoseReply,
        false => Verdict::Pass,
    });
    feed.block(&["log+2|2"]);
    sink.wait_for_block(2);
    assert_eq!(sink.report().detail["retries"], 1);
    sink.stop();
    assert_eq!(server.sql(DB, "SELECT key FROM log ORDER BY key"), "1\n2");
}

#[test]
fn q6_a_database_restored_from_backup_resumes_from_its_own_cursor() {
    let Some(server) = Postgres::start() else { return };
    let mut feed = Feed::new(tables());
    let cx = feed.sink(&server.create("app"));
    feed.block(&["kv=1|1", "log+1|1"]);
    feed.block(&["kv=1|2", "log+2|2"]);
    feed.drain(&cx);
    let dump = feed.folder.path().join("dump");
    succeed(Command::new(server.programs().join("pg_dump")).args(["-Fc", &server.url("app"), "-f"]).arg(&dump));
    feed.fork(1);
    feed.block(&["kv=2|3", "log+3|3"]);
    feed.finalize(2);
    feed.drain(&cx);
    server.sql(DB, "DROP DATABASE app WITH (FORCE)");
    succeed(Command::new(server.programs().join("pg_restore")).args(["-d", &server.create("app")]).arg(&dump));
    feed.drain(&cx);
    assert_eq!(server.sql("app", "TABLE kv UNION ALL TABLE log ORDER BY 2, 3"), "0|1|1\n0|1|1\n1|2|3\n1|3|3");
}

#[test]
fn q7_a_refused_row_halts_at_its_block_and_is_named() {
    let Some(server) = Postgres::start() else { return };
    let mut noise = vec![0; 20_000];
    StdRng::seed_from_u64(1).fill_bytes(&mut noise);
    let mut feed = Feed::new(vec![table("posts", TableKind::Append, &["id"], &["id:u32", "body:bytes"])]);
    let cx = feed.sink(&server.url(DB));
    feed.block(&["posts+0|00"]);
    feed.drain(&cx);
    server.sql(DB, "CREATE INDEX bodies ON posts (body); ALTER TABLE posts ADD CONSTRAINT lucky CHECK (id <> 133)");
    for block in 2..20 {
        let body = |id| if id == 72 { const_hex::encode(&noise) } else { "00".into() };
        feed.block(&(block * 10..block * 10 + 5).map(|id| format!("posts+{id}|{}", body(id))).collect::<Vec<_>>());
    }
    assert_has(&feed.halts(&cx), &["table `posts`", "id = 72", "block 7", "index row", "\nhelp: "]);
    assert_eq!((cx.activity.report().block, &*server.sql(DB, "SELECT max(id) FROM posts")), (Some(6), "64"));
    server.sql(DB, "DROP INDEX bodies");
    assert_has(&feed.halts(&cx), &["table `posts`", "id = 133", "block 13", "lucky"]);
    assert!(!cx.activity.report().detail.contains_key("retries"));

    server.sql(
        DB,
        "ALTER TABLE posts DROP CONSTRAINT lucky; CREATE SEQUENCE tries;
        CREATE FUNCTION clash() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN IF nextval(''tries'') = 1 THEN RAISE deadlock_detected; END IF; RETURN NEW; END';
        CREATE TRIGGER clash BEFORE INSERT ON posts FOR EACH ROW EXECUTE FUNCTION clash()",
    );
    feed.drain(&cx);
    assert_eq!(cx.activity.report().detail["retries"], 1);
    assert_eq!(server.sql(DB, "SELECT count(*) FROM posts"), "91");
}

#[test]
fn the_users_own_tables_take_typed_rows_and_json() {
    let Some(server) = Postgres::start() else { return };
    let owners = table("owners", TableKind::Keyed, &["id"], &["id:u64", "owner:address"]);
    let mut feed = Feed::new(vec![owners, Table::json("events")]);
    let options = SinkOptions { tables: vec!["events=activity".into()], ..Default::default() };
    let cx = feed.sink_with(&server.url(DB), options);
    server.sql(
        DB,
        "CREATE TABLE owners (id integer, owner varchar(42), note text DEFAULT 'new');
        INSERT INTO owners VALUES (1, 'nobody', 'mine');
        CREATE TABLE activity (id serial PRIMARY KEY, kind text, amount numeric, who bytea, _cursor bigint);
        INSERT INTO activity (kind) VALUES ('mine')",
    );
    assert_has(&refusal(&cx), &["ALTER TABLE \"public\".\"owners\" ADD _cursor bigint"]);
    server.sql(DB, "ALTER TABLE owners ADD _cursor bigint");
    assert_has(&refusal(&cx), &["table `owners`", "give the table a primary key"]);
    server.sql(DB, "ALTER TABLE owners ADD PRIMARY KEY (id)");
    block_on(weir_sinks::check(&cx)).unwrap();
    assert_eq!(server.sql(DB, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"), "2");

    let address = "ab".repeat(20);
    feed.block(&[format!(r#"events+{{"kind":"tip","amount":{U256_MAX},"who":"0xabcd","other":1,"_cursor":"x"}}"#)]);
    feed.block(&[format!("owners=1|{address}"), format!("owners=2|{address}"), "events+{}".into()]);
    feed.drain(&cx);
    assert_eq!(server.sql(DB, "TABLE owners ORDER BY id"), format!("1|0x{address}|mine|1\n2|0x{address}|new|1"));
    assert_eq!(server.sql(DB, "TABLE activity ORDER BY id"), format!("1|mine|||\n2|tip|{U256_MAX}|\\xabcd|0\n3||||1"));
    feed.fork(1);
    feed.drain(&cx);
    assert_eq!(server.sql(DB, "TABLE owners"), "1|nobody|mine|");
    block_on(weir_sinks::reset(&cx)).unwrap();
    assert_eq!(server.sql(DB, "SELECT kind FROM activity"), "mine");
}

#[test]
fn added_columns_and_tables_follow_a_swap_and_survive_an_undo() {
    let Some(server) = Postgres::start() else { return };
    let mut feed = Feed::new(tables());
    let sink = Live::start(&feed.sink(&server.url(DB)));
    feed.block(&["kv=1|1"]);
    feed.block(&["kv=1|2"]);
    sink.wait_for_block(2);
    let wider = table("kv", TableKind::Keyed, &["key"], &["key:i64", "value:i64", "note:text", "tags:text[]"]);
    feed.extend(&[wider, tables().remove(1), Table::json("docs")]);
    feed.block(&["kv=1|3|new|a,b", "docs+{}"]);
    sink.wait_for_block(3);
    assert_eq!(server.sql(DB, "SELECT * FROM kv, docs"), "2|1|3|new|{a,b}|2|{}");
    feed.fork(1);
    sink.wait_for_block(1);
    assert_eq!(server.sql(DB, "TABLE kv"), "0|1|1||{}");
    sink.stop();
}

#[test]
fn blocks_are_rows_and_dropped_tables_are_noticed() {
    let Some(server) = Postgres::start() else { return };
    let mut blocks = Feed::of("example.Block", Vec::new());
    blocks.raw_block(vec![0, 1, 2]);
    blocks.drain(&blocks.sink(&server.url(DB)));
    assert_eq!(server.sql(DB, "TABLE blocks"), r"0|1|\x0001|1970-01-01 00:00:12+00|\x000102");

    let mut feed = Feed::new(tables());
    let cx = feed.sink(&server.url(DB));
    feed.block(&["kv=1|1", "log+1|1"]);
    feed.drain(&cx);
    server.sql(DB, "DROP TABLE log");
    assert_has(&feed.halts(&cx), &["table `log` is gone", "weir sink reset"]);
    server.sql(DB, "DROP TABLE kv");
    feed.drain(&cx);
    assert_eq!(server.sql(DB, "SELECT * FROM kv, log"), "0|1|1|0|1|1");
}

#[test]
fn a_destination_has_one_writer() {
    let Some(server) = Postgres::start() else { return };
    simulation::ownership(&server.url(DB), || server.sql(DB, "SELECT count(*) FROM log").parse().unwrap());
}

#[test]
fn tls_checks_what_the_sslmode_asks_for() {
    let Some(mut server) = Postgres::start() else { return };
    let mut feed = Feed::new(tables());
    let (url, data) = (server.url(DB), server.data_dir());
    assert_has(
        &refusal(&feed.sink(&format!("{url}?sslmode=require"))),
        &["server does not support TLS", "sslmode=prefer"],
    );
    let certify = |name: &str, more: &str| {
        let args =
            format!("req -x509 -nodes -newkey rsa:2048 -subj /CN={name} -keyout {name}.key -out {name}.crt {more}");
        succeed(Command::new("openssl").args(args.split_whitespace()).current_dir(&data));
        server.give(&data.join(format!("{name}.key")));
    };
    let leaf = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    for (name, more) in [("ca", ""), ("stranger", ""), ("server", leaf), ("postgres", leaf)] {
        certify(name, more);
    }
    std::fs::write(data.join("postgresql.auto.conf"), "ssl = on\nssl_ca_file = 'ca.crt'\n").unwrap();
    server.create("strict");
    std::fs::write(
        data.join("pg_hba.conf"),
        "hostssl strict all 127.0.0.1/32 cert\nhostssl all all 127.0.0.1/32 trust\n",
    )
    .unwrap();
    server.restart();

    feed.block(&["log+1|1"]);
    let root = |name: &str| format!("sslrootcert={}/{name}.crt", data.display());
    let misnamed = format!("postgres://postgres@localhost:{}/{DB}?hostaddr=127.0.0.1&{}", server.port, root("ca"));
    for (spec, refused) in [
        (url.clone(), None),
        (format!("{url}?sslmode=require"), None),
        (format!("{url}?sslmode=verify-full&{}", root("ca")), None),
        (format!("{misnamed}&sslmode=verify-ca"), None),
        (format!("{url}?sslmode=disable"), Some("no encryption")),
        (format!("{url}?sslmode=verify-full"), Some("UnknownIssuer")),
        (format!("{url}?sslmode=require&{}", root("stranger")), Some("UnknownIssuer")),
        (format!("{misnamed}&sslmode=verify-full"), Some("not valid for name")),
        (server.url("strict"), Some("client certificate")),
    ] {
        match refused {
            Some(cause) => assert_has(&refusal(&feed.sink(&spec)), &[cause]),
            None => block_on(weir_sinks::check(&feed.sink(&spec))).unwrap(),
        }
    }
    let data = data.display();
    feed.drain(&feed.sink(&format!("{}?sslcert={data}/postgres.crt&sslkey={data}/postgres.key", server.url("strict"))));
}
