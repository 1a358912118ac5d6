//! Text as spreadsheets and databases export it.

use arrow::array::{ArrayRef, StringArray};

use super::*;

fn notation(date_format: &str, decimal: char, thousands: char) -> Reading {
    let (date_format, decimal, thousands) =
        (Some(date_format.to_owned()), Some(decimal), Some(thousands));
    Reading { notation: Notation { date_format, decimal, thousands }, ..Reading::default() }
}

#[test]
fn a_spreadsheets_export_reads_in_its_own_notation() {
    let schema = "placed date, amount numeric(10,2)";
    for (row, how) in [
        ("15.01.2024;-1.234,50", notation("DD.MM.YYYY", ',', '.')),
        ("1/15/2024;-1,234.5", notation("MM/DD/YYYY", '.', ',')),
        ("15/01/2024;-1\u{202f}234,5", notation("DD/MM/YYYY", ',', ' ')),
        ("15-Jan-24;-1’234.50", notation("DD-Mon-YY", '.', '\'')),
    ] {
        let file = format!("placed;amount\n{row}\n");
        assert_eq!(read_with(&file, Format::Csv, &how, schema), "(2024-01-15, -1234.50)");
        assert_eq!(
            read_with(&file, Format::Csv, &how, ""),
            "placed date, amount double precision\n(2024-01-15, -1234.5)"
        );
    }
    let (plain, german) = (Reading::default(), notation("DD.MM.YYYY", ',', '.'));
    for (row, how, expected) in [
        ("15.01.2024;1", &plain, "`date_format`"),
        ("2024-01-15;1.234,50", &plain, "`decimal: \",\"` and `thousands: \".\"`"),
        ("15.01.2024;1.5", &german, "\"1.5\" is not a number with `decimal` \",\""),
        ("01.15.2024;1", &german, "column `placed`"),
        ("30.02.2024;1", &german, "column `placed`"),
    ] {
        let file = format!("placed;amount\n{row}\n");
        assert_has(&read_with(file, Format::Csv, how, schema), expected);
    }
}

#[test]
fn tabs_mean_what_the_tool_that_wrote_them_meant() {
    for (rows, expected) in [
        // A spreadsheet.
        ("1\t\"a\tb\"\n2\t\"5\"\" pipe\"\n", "(1, a\tb)\n(2, 5\" pipe)"),
        // PostgreSQL's COPY.
        ("1\ta\\tb\\\\\n2\t\\N\n3\t\n4\t\"x\n", "(1, a\tb\\)\n(2, NULL)\n(3, )\n(4, \"x)"),
        // A tool that quotes nothing.
        ("1\t\"Heroes\" (live)\n2\tC:\\dir\n", "(1, \"Heroes\" (live))\n(2, C:\\dir)"),
        ("1\t\"open\n2\tb\n3\tshut\"\n", "(1, \"open)\n(2, b)\n(3, shut\")"),
    ] {
        assert_eq!(read(format!("id\ts\n{rows}"), Format::Csv, "id int, s text"), expected);
    }
    let how = Reading { quoting: Some(Quoting::Backslash), ..Reading::default() };
    assert_eq!(read_with("id\ts\n1\ta\\nb\n", Format::Csv, &how, "s text"), "(a\nb)");
}

#[test]
fn a_record_with_no_value_is_a_row_if_the_playbook_says_so() {
    let how = Reading { empty_rows: Some(EmptyRows::Keep), ..Reading::default() };
    let (file, schema) = ("a,b\n1,2\n,\n", "a int, b int");
    assert_eq!(read(file, Format::Csv, schema), "(1, 2)");
    assert_eq!(read_with(file, Format::Csv, &how, schema), "(1, 2)\n(NULL, NULL)");
}

#[test]
fn any_text_that_is_written_reads_back_the_same() {
    let mut random = StdRng::seed_from_u64(4);
    let pieces =
        ["", "", "a", "1", " ", ",", ";", "|", "\t", "\"", "\n", "\r", "\\", "\\N", "\x1a"];
    for round in 0..3000 {
        let (width, height) = (random.random_range(1..4), random.random_range(1..5));
        let mut value = || {
            let text = (0..random.random_range(1..4)).map(|_| *pieces.choose(&mut random).unwrap());
            Some(text.collect::<String>()).filter(|_| random.random_bool(0.7))
        };
        let columns = ["a", "b", "c"][..width].iter().map(|name| {
            (*name, Arc::new((0..height).map(|_| value()).collect::<StringArray>()) as ArrayRef)
        });
        let rows = RecordBatch::try_from_iter(columns).unwrap();
        let mut survey = Survey::default();
        survey.observe(&rows);
        let mut writer =
            Writer::new(Format::Csv, b",\t|"[round % 3], &rows.schema(), &survey).unwrap();
        let file = [writer.write(&rows).unwrap(), writer.finish().unwrap()].concat();
        let schema = ["a text", "b text", "c text"][..width].join(", ");
        let (_, parts) = decode(&file, Format::Csv, &Reading::default(), &schema)
            .unwrap_or_else(|error| panic!("{}: {error}", file.escape_ascii()));
        let read = parts.first().map(|part| &part.columns[..]);
        assert_eq!(read, Some(rows.columns()), "{}", file.escape_ascii());
    }
}

#[test]
fn bytes_that_are_not_in_the_named_encoding_are_an_error() {
    let how = Reading { encoding: Some("shift_jis".into()), ..Reading::default() };
    assert_eq!(read_with(b"s\n\x93\xfa\n", Format::Csv, &how, "s text"), "(日)");
    assert_has(&read_with(b"s\n\x93\n", Format::Csv, &how, "s text"), "line 2, column `s`");
}
