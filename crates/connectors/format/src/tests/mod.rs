mod dialects;
mod old_parquet;

use std::{
    io::{Cursor, Read, Write},
    sync::Arc,
};

use arrow::array::RecordBatch;
use bytes::Bytes;
use noetl_core::Result;
use noetl_pb::Column;
use noetl_types::{ColumnBuilder, ColumnWriter, Type, row_text};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::{Format, Reading, window::CHUNK_BYTES, *};

struct Memory(Bytes);

impl Input for Memory {
    fn name(&self) -> &str {
        "f"
    }

    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_from(&self, offset: u64) -> Result<Box<dyn Read + Send>> {
        Ok(Box::new(Cursor::new(self.0.slice(offset as usize..))))
    }

    fn read_range(&self, offset: u64, length: usize) -> Result<Bytes> {
        Ok(self.0.slice(offset as usize..offset as usize + length))
    }
}

fn chunks(file: &[u8], format: Format, how: &Reading, at: Place) -> Result<Vec<(Chunk, Place)>> {
    let mut chunker = Chunker::open(
        Arc::new(Memory(file.to_vec().into())),
        format,
        how,
        at,
        noetl_core::MemoryLimit::AMPLE,
    )?;
    let next = || chunker.next_chunk().transpose().map(|chunk| Ok((chunk?, chunker.place())));
    std::iter::from_fn(next).collect()
}

/// From `name type` pairs with commas between them.
fn columns(schema: &str) -> Vec<Column> {
    let pairs = schema.split(", ").filter_map(|column| column.split_once(' '));
    pairs.map(|(name, ty)| Column::new(name, ty)).collect()
}

fn decode(
    file: &[u8],
    format: Format,
    how: &Reading,
    schema: &str,
) -> Result<(Vec<Column>, Vec<Decoded>)> {
    let chunks: Vec<Chunk> =
        chunks(file, format, how, Place::default())?.into_iter().map(|c| c.0).collect();
    let inferred = schema.is_empty();
    let columns = if inferred { infer(&chunks[..chunks.len().min(1)])? } else { columns(schema) };
    let mut decoder = decoder(&columns, DecodeOptions { inferred, ..Default::default() })?;
    Ok((columns, chunks.iter().map(|chunk| decoder.decode(chunk)).collect::<Result<_>>()?))
}

/// The columns if they were inferred, then the rows, then the errors; one a line.
fn read_with(file: impl AsRef<[u8]>, format: Format, how: &Reading, schema: &str) -> String {
    let (columns, parts) = match decode(file.as_ref(), format, how, schema) {
        Ok(decoded) => decoded,
        Err(error) => return error.to_string(),
    };
    let columns: Vec<String> = columns.iter().map(|c| format!("{} {}", c.name, c.r#type)).collect();
    let rows = parts.iter().flat_map(|part| (0..part.rows).map(|row| row_text(&part.columns, row)));
    let errors = parts.iter().flat_map(|part| &part.rejected).map(|(error, _)| error.to_string());
    let heading = schema.is_empty().then(|| columns.join(", "));
    heading.into_iter().chain(rows).chain(errors).collect::<Vec<_>>().join("\n")
}

fn read(file: impl AsRef<[u8]>, format: Format, schema: &str) -> String {
    read_with(file, format, &Reading::default(), schema)
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(
        text.contains(part),
        "no {part:?} in {}",
        &text[text.ceil_char_boundary(text.len().saturating_sub(600))..]
    );
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut zip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    zip.write_all(bytes).unwrap();
    zip.finish().unwrap()
}

#[test]
fn csv_gives_the_same_rows_however_it_was_saved() {
    let clean = "id,name,cost\n1,Zoë,1.5\n2,5\" pipe,\n";
    let utf16 = |mark: &str, bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("{mark}{clean}").encode_utf16().flat_map(bytes).collect()
    };
    let texts = [
        clean.to_owned(),
        clean.trim_end().to_owned(),
        format!("\u{feff}{clean}\x1a"),
        format!("Monthly report\nExported Jan 5, 2024\n\n{clean}"),
        format!("Report,,\n,,\n{clean},,\n"),
        format!("sep=;\r\n{}", clean.replace(',', ";")),
        clean.replace(',', "\t"),
        clean.replace(',', "|"),
        clean.replace(',', ", "),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', "\n \n"),
        clean.replace('\n', ",,\r\n"),
        "\"id\",\"name\",\"cost\"\n\"1\",\"Zoë\",\"1.5\"\n\"2\",\"5\"\" pipe\",\"\"\n".to_owned(),
    ];
    let encoded =
        [utf16("\u{feff}", u16::to_le_bytes), utf16("", u16::to_be_bytes), gzip(clean.as_bytes())];
    let rows = "(1, Zoë, 1.5)\n(2, 5\" pipe, NULL)";
    for file in texts.map(String::into_bytes).into_iter().chain(encoded) {
        let expected = format!("id bigint, name text, cost double precision\n{rows}");
        assert_eq!(read(&file, Format::Csv, ""), expected, "{}", file.escape_ascii());
    }
    assert_eq!(read("id\n1.0\n", Format::Csv, "id int"), "(1)");
    let shouted = clean.replace("id,name,cost", "ID, Full Name ,Cost");
    assert_eq!(read(shouted, Format::Csv, "id int, full_name text, cost real"), rows);
}

#[test]
fn what_cannot_be_read_names_its_line_and_cause() {
    let schema = "id int, name text";
    for (file, expected) in [
        (
            &b"id,name\n1,\"a\nb\"\nx,c\n3,d\n"[..],
            "(3, d)\nf: line 4, column `id`: invalid input syntax for type integer: \"x\"",
        ),
        (b"id,name\n1,a\n2,b,c\n3,d", "f: line 3: the row has 3 field(s), but the header has 2"),
        (b"id,name\n1,a\n2\n3,d", "f: line 3: the row has 1 field(s)"),
        (b"id,name\n1,a\n2,\"b\n3,c\n", "f: line 3: a quote is never closed"),
        (b"id,name\n1,\"a\"b\n", "line 2, column `name`: text follows its closing quote"),
        (b"id,name\n1,Zo\xeb\n", "given; set the file's `encoding`"),
        (b"id,name\nNA,a\n", "add it to `null_values`"),
        (b"id,name\n3000000000,a\n", "out of range"),
        (b"id,nmae\n1,a\n", "f: there is no column `name` (did you mean `nmae`?)"),
        (b"id,name,name\n1,a,b\n", "more than one column is named `name`"),
        (b"PK\x03\x04\x14\0\x06\0", "save a workbook as CSV"),
        (&gzip(b"id,name\n1,a\n2,b\n")[..30], "cut short"),
    ] {
        assert_has(&read(file, Format::Csv, schema), expected);
    }
    assert_has(&read("d\n01/02/2024\n", Format::Csv, "d date"), "the day or the month first");
    let endless = format!("id,name\n1,a\n2,\"{}", "x".repeat(17 << 20));
    assert_has(&read(endless, Format::Csv, schema), "line 3: a record is longer than the limit");
}

#[test]
fn options_override_what_is_recognised() {
    let how = Reading {
        delimiter: Some(':'),
        null_values: vec!["NA".into()],
        encoding: Some("latin1".into()),
        skip_lines: Some(1),
        ..Reading::default()
    };
    let file = b"a:b\nn:s\nNA:\"NA\"\n1:NA\n2:\"\"\n3:Zo\xeb";
    let expected = "n bigint, s text\n(NULL, NA)\n(1, NULL)\n(2, )\n(3, Zoë)";
    assert_eq!(read_with(file, Format::Csv, &how, ""), expected);
}

#[test]
fn inference_loses_nothing() {
    for (values, expected) in [
        ("7 007", "text"),
        ("7 NA", "text"),
        ("1 +14155550100", "text"),
        ("1 12E345", "text"),
        ("-1 0", "bigint"),
        ("1 2.50 1e-3", "double precision"),
        ("1 450000000000000000001", "numeric"),
        ("0.1234567890123456789", "numeric"),
        ("TRUE false", "boolean"),
        ("2024-02-29", "date"),
        ("2024-02-29 2023-02-29", "text"),
        ("2024-02-29 2024-03-01T10:00:00.5", "timestamp"),
        ("2024-03-01T10:00:00+02:00", "timestamptz"),
    ] {
        let file = format!("v\n{}", values.replace(' ', "\n"));
        let (columns, parts) =
            decode(file.as_bytes(), Format::Csv, &Reading::default(), "").unwrap();
        assert_eq!(
            columns[0].r#type.parse::<Type>().unwrap(),
            expected.parse().unwrap(),
            "{values}"
        );
        assert_eq!(parts[0].rows, values.split(' ').count(), "{values}");
    }
}

#[test]
fn a_late_row_that_does_not_fit_says_how_to_declare_the_type() {
    let row = format!("1,2024-01-01,{}\n", "x".repeat(1000));
    let file = format!("n,d,s\n{}007,2024-01-01,x\n1,2024-01-01 10:00:00,x\n", row.repeat(1100));
    let result = read(file, Format::Csv, "");
    assert_has(&result, "line 1102, column `n`: \"007\" does not fit bigint, the type inferred");
    assert_has(&result, "line 1103, column `d`");
    assert_has(&result, "declare the column's type in `schema`");
}

#[test]
fn random_csv_is_read_as_the_csv_crate_wrote_it() {
    let mut random = StdRng::seed_from_u64(1);
    let pieces =
        ["a", "é", ",", "\"", "\n", "\r\n", " ", "a stretch of plain text that fills blocks"];
    let mut writer = ::csv::Writer::from_writer(Vec::new());
    writer.write_record(["n", "a", "b"]).unwrap();
    let mut expected = Vec::new();
    while writer.get_ref().len() < CHUNK_BYTES * 5 / 2 {
        let mut text = || -> String {
            (0..random.random_range(1..12)).map(|_| *pieces.choose(&mut random).unwrap()).collect()
        };
        let record = [expected.len().to_string(), text(), text()];
        writer.write_record(&record).unwrap();
        expected.push(record);
    }
    let file = writer.into_inner().unwrap();
    let (_, parts) =
        decode(&file, Format::Csv, &Reading::default(), "n int, a text, b text").unwrap();
    let mut expected = expected.into_iter().enumerate();
    for part in &parts {
        let writers: Vec<_> =
            part.columns.iter().map(|c| ColumnWriter::new(c.as_ref()).unwrap()).collect();
        for row in 0..part.rows {
            let found = [0, 1, 2].map(|column| writers[column].string(row).unwrap());
            assert_eq!(Some((part.positions.value(row) as usize, found)), expected.next());
        }
    }
    assert_eq!((parts.len(), expected.next()), (3, None));
}

#[test]
fn the_fast_parsers_agree_with_the_general_ones() {
    let mut random = StdRng::seed_from_u64(2);
    let mut digits = |most: usize| -> String {
        let length = random.random_range(0..=most);
        (0..length).map(|_| char::from(*b"00112345678999".choose(&mut random).unwrap())).collect()
    };
    let mut values = Vec::new();
    for round in 0..1500 {
        let sign = ["", "-", "", "x"][round % 4];
        values.push(format!("{sign}{}{}", round % 10, digits(20)));
        values.push(format!("{sign}{}.{}", digits(17), digits(round % 20)));
        let (month, day, hour) = (round % 14, round % 33, round % 26);
        let zone = ["", "Z", "+02"][round % 3];
        values.push(format!(
            "2024-{month:02}-{day:02}T{hour:02}:59:{:02}.{}{zone}",
            round % 62,
            digits(7)
        ));
    }
    let file = format!("v\n{}", values.join("\n"));
    let types =
        ["int2", "int4", "int8", "float8", "numeric(12,3)", "numeric", "timestamp", "timestamptz"];
    for ty in types {
        let mut builder = ColumnBuilder::new(&ty.parse().unwrap(), 0);
        for value in &values {
            let whole = value.strip_suffix(".0").filter(|_| ty.starts_with("int"));
            let _ = builder.push_text(whole.unwrap_or(value));
        }
        let (_, parts) =
            decode(file.as_bytes(), Format::Csv, &Reading::default(), &format!("v {ty}")).unwrap();
        assert!(builder.len() > 50 && parts[0].columns[0] == builder.finish(), "{ty}");
    }
}

#[test]
fn json_gives_the_same_rows_however_it_is_framed() {
    let (a, b) = (r#"{"id": 1, "s": "a\"]\u00e9", "j": {"k": [1]}}"#, r#"{"s": null, "id": 2}"#);
    let expected = "id bigint, s text, j jsonb\n(1, a\"]é, {\"k\": [1]})\n(2, NULL, NULL)";
    let spread = format!("{}\n{b}", a.replacen('{', "{\n", 1));
    for file in
        [format!("[{a},\n{b}]\n"), format!("\u{feff}{a}\r\n\r\n{b}"), format!("{a}\r{b}"), spread]
    {
        assert_eq!(read(&file, Format::Json, ""), expected);
        assert_eq!(read(&file, Format::Ndjson, ""), expected);
    }
    let wrapped = format!(r#"{{"x": {{"data": 1}}, "r": {{"data": [{a}, {b}], "n": 2}}}}"#);
    let how =
        Reading { rows: Some(noetl_options::Path::Text("r.data".into())), ..Reading::default() };
    assert_eq!(read_with(wrapped, Format::Json, &how, ""), expected);
    assert_has(&read(format!(r#"{{"data": [{a}]}}"#), Format::Json, "id int"), "set `rows: data`");
    assert_has(&read(format!("[{a},\n{b}"), Format::Json, ""), "line 2: the JSON is cut short");
    assert_has(
        &read(format!("{a}\n{{oops\n{b}"), Format::Ndjson, "id int"),
        "(1)\n(2)\nf: line 2: the row is not JSON",
    );
    assert_eq!(read("[3, 4]", Format::Json, ""), "value bigint\n(3)\n(4)");
    assert_eq!(read(r#"{"T": ["a\"", null]}"#, Format::Json, "t text[]"), r#"({"a\"",NULL})"#);
}

#[test]
fn a_huge_json_integer_is_kept_or_refused_but_never_dropped() {
    let file = r#"{"id":1,"wei":450000000000000000001}"#;
    assert_eq!(read(file, Format::Ndjson, "id int"), "(1)");
    assert_eq!(
        read(file, Format::Ndjson, ""),
        "id bigint, wei numeric\n(1, 450000000000000000001)"
    );
    assert_eq!(read(file, Format::Ndjson, "wei numeric(30,0)"), "(450000000000000000001)");
    let refused = read(file, Format::Ndjson, "wei bigint");
    assert_has(&refused, "f: line 1, column `wei`");
    assert_has(&refused, "out of range");
}

fn write(format: Format, batches: &[RecordBatch]) -> Vec<u8> {
    let mut survey = Survey::default();
    batches.iter().for_each(|batch| survey.observe(batch));
    let mut writer = Writer::new(format, b',', &batches[0].schema(), &survey).unwrap();
    let mut file: Vec<u8> = batches.iter().flat_map(|batch| writer.write(batch).unwrap()).collect();
    file.extend(writer.finish().unwrap());
    file
}

fn batch(file: &str, schema: &str) -> RecordBatch {
    let (columns, mut parts) =
        decode(file.as_bytes(), Format::Csv, &Reading::default(), schema).unwrap();
    assert_eq!(parts[0].rejected, []);
    RecordBatch::try_new(noetl_types::schema(&columns).unwrap(), parts.remove(0).columns).unwrap()
}

const FORMATS: [Format; 4] = [Format::Csv, Format::Json, Format::Ndjson, Format::Parquet];

#[test]
fn every_type_survives_every_format() {
    let schema = "a int2, b bool, c float4, d numeric(6,2), e numeric, f text, g bytea, h uuid, \
                  i jsonb, j date, k time, l timestamp, m timestamptz, n interval, o int[]";
    let file = "a;b;c;d;e;f;g;h;i;j;k;l;m;n;o\n\
        1;t;NaN;1.50;1e-20;\"a,\"\"\n\";\\x00ff;a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11;{\"k\":[1]};\
        2024-02-29;01:02:03.5;2024-01-01 10:00;2024-01-01 10:00+02;1 day -00:00:01;{1,NULL}\n\
        2;;;;;\"\";;;;;;;;;\n";
    let rows = batch(file, schema);
    for format in FORMATS {
        assert_eq!(
            read(write(format, &[rows.slice(0, 1), rows.slice(1, 1)]), format, schema),
            read(file, Format::Csv, schema)
        );
        assert_eq!(read(write(format, &[rows.slice(0, 0)]), format, schema), "");
    }
}

#[test]
fn a_read_resumes_at_any_chunk() {
    let wide =
        batch(&format!("n,s\n{}", format!("1,{}\n", "x".repeat(999)).repeat(800)), "n int, s text");
    let narrow = batch(&format!("n\n{}", "1\n".repeat(140_000)), "n int");
    for format in FORMATS {
        let rows = if format == Format::Parquet { &narrow } else { &wide };
        let file = write(format, &[rows.clone(), rows.clone(), rows.clone()]);
        let zipped = (format == Format::Csv).then(|| gzip(&file));
        for file in zipped.into_iter().chain([file]) {
            let all = chunks(&file, format, &Reading::default(), Place::default()).unwrap();
            assert_eq!((all.len(), all[2].1.position as usize), (3, rows.num_rows() * 3));
            for (index, (_, place)) in all.iter().enumerate() {
                assert!(
                    chunks(&file, format, &Reading::default(), *place).unwrap() == all[index + 1..]
                );
            }
            let mut decoder = decoder(&[], DecodeOptions::default()).unwrap();
            let decoded = all.iter().map(|(chunk, _)| decoder.decode(chunk).unwrap().rows);
            assert_eq!(decoded.sum::<usize>(), rows.num_rows() * 3);
        }
    }
}

#[test]
fn a_parquet_value_that_does_not_fit_names_its_row() {
    let file = write(Format::Parquet, &[batch("n\n1\n70000\n3\n", "n int")]);
    assert_has(&read(&file, Format::Parquet, "n int2"), "(1)\n(3)\nf: row 2, column `n`");
    assert_has(&read(&file[..file.len() - 9], Format::Parquet, ""), "not readable Parquet");
}

#[test]
fn damaged_text_never_panics_and_invents_no_rows() {
    let mut random = StdRng::seed_from_u64(3);
    let pieces: Vec<&[u8]> =
        b"a 1 - . , ; \" \" \n \n \r \0 \xff [ ] { } : \\ sep=".split(|b| *b == b' ').collect();
    for round in 0..3000 {
        let length = random.random_range(0..40);
        let file: Vec<u8> =
            (0..length).flat_map(|_| pieces.choose(&mut random).unwrap().to_vec()).collect();
        if let Ok((_, parts)) = decode(&file, FORMATS[round % 3], &Reading::default(), "") {
            assert!(parts.iter().map(|part| part.rows).sum::<usize>() <= file.len());
        }
    }
}
