//! Parquet as only older or rarer writers make it. Today's writers are run in the end-to-end tests.

use ::parquet::{
    data_type::{ByteArrayType, DataType, Int32Type, Int64Type, Int96, Int96Type},
    file::{
        metadata::{KeyValue, ParquetMetaDataReader, ParquetMetaDataWriter},
        properties::WriterProperties,
        writer::SerializedFileWriter,
    },
    schema::parser::parse_message_type,
};

use super::*;

fn file_of<T: DataType>(column: &str, values: &[T::T], spark: Option<&str>) -> Vec<u8> {
    let schema = parse_message_type(&format!("message m {{ required {column}; }}")).unwrap();
    let notes =
        spark.map(|own| vec![KeyValue::new("org.apache.spark.version".into(), own.to_owned())]);
    let properties =
        WriterProperties::builder().set_dictionary_enabled(false).set_key_value_metadata(notes);
    let mut file =
        SerializedFileWriter::new(Vec::new(), schema.into(), properties.build().into()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut writer = group.next_column().unwrap().unwrap();
    writer.typed::<T>().write_batch(values, None, None).unwrap();
    writer.close().unwrap();
    group.close().unwrap();
    file.into_inner().unwrap()
}

#[test]
fn converted_types_give_their_values() {
    let bytes = |column, value: &str| file_of::<ByteArrayType>(column, &[value.into()], None);
    let int32 = |column, value| file_of::<Int32Type>(column, &[value], None);
    let int64 = |column, value| file_of::<Int64Type>(column, &[value], None);
    for (file, expected) in [
        (bytes("binary v (ENUM)", "red"), "v text\n(red)"),
        (bytes("binary v (JSON)", "[1,2]"), "v jsonb\n([1, 2])"),
        (bytes("binary v (BSON)", "\x05"), "v bytea\n(\\x05)"),
        (bytes("binary v (DECIMAL(5,2))", "\x01\0"), "v numeric(5,2)\n(2.56)"),
        (int32("int32 v (UINT_32)", -1), "v bigint\n(4294967295)"),
        (int32("int32 v (TIME_MILLIS)", 1500), "(00:00:01.5)"),
        (int64("int64 v (UINT_64)", -1), "v numeric(20,0)\n(18446744073709551615)"),
        (int64("int64 v (TIMESTAMP_MILLIS)", -1), "(1969-12-31 23:59:59.999+00)"),
        (int64("int64 v (TIMESTAMP_MILLIS)", i64::MAX / 2), "out of range"),
    ] {
        assert_has(&read(file, Format::Parquet, ""), expected);
    }
    assert_eq!(read(bytes("binary v", "Impala"), Format::Parquet, "v text"), "(Impala)");
}

#[test]
fn int96_reads_over_its_whole_range_unless_its_calendar_is_julian() {
    let days = [5_373_484, 1_721_426].map(|day| Int96::from(vec![1000, 0, day]));
    let read = |spark| {
        read(file_of::<Int96Type>("int96 v", &days, Some(spark)), Format::Parquet, "v timestamp")
    };
    assert_eq!(read("3.5.1"), "(9999-12-31 00:00:00.000001)\n(0001-01-01 00:00:00.000001)");
    assert_has(&read("2.4.8"), "row 2, column `v`: it is before 1582-10-15");
}

#[test]
fn a_dictionary_offset_of_zero_means_none() {
    let mut file = file_of::<Int32Type>("int32 v", &[7, 8], None);
    let stored = ParquetMetaDataReader::new().parse_and_finish(&Bytes::from(file.clone()));
    let mut footer = stored.unwrap().into_builder();
    let mut group = footer.take_row_groups().remove(0).into_builder();
    let column = group.take_columns().remove(0).into_builder().set_dictionary_page_offset(Some(0));
    let group = group.add_column_metadata(column.build().unwrap()).build().unwrap();
    ParquetMetaDataWriter::new(&mut file, &footer.add_row_group(group).build()).finish().unwrap();
    assert_eq!(read(file, Format::Parquet, "v int"), "(7)\n(8)");
}
