//! The constraints of a target that valid changes could break just by their order.

use noetl_core::Result;

use crate::{
    names::{TableName, list, literal, quote},
    wire::Connection,
};

#[derive(Default)]
pub(super) struct Constraints {
    /// It has a foreign key, or another table has one to it.
    has_references: bool,
    /// Such a key does more than check, when a row is deleted.
    pub(super) acts_on_delete: bool,
    /// The columns in its unique indexes and exclusion constraints, other than those of the key.
    pub(super) unique: Vec<Unique>,
    /// Quoted: the columns that can be inserted.
    pub(super) stored_columns: Vec<String>,
}

pub(super) struct Unique {
    /// Quoted.
    pub(super) column: String,
    /// SQL for a value that no other row has, if its type has such.
    pub(super) spare: Option<String>,
}

impl Constraints {
    pub(super) fn depend_on_order(&self) -> bool {
        self.has_references || !self.unique.is_empty()
    }

    pub(super) async fn of(
        connection: &mut Connection,
        table: &TableName,
        key: &[&str],
    ) -> Result<Self> {
        let oid = table.oid();
        let references = format!(
            "SELECT count(*) > 0, bool_or(confrelid = {oid} AND confdeltype <> 'a') FROM pg_constraint \
             WHERE contype = 'f' AND {oid} IN (conrelid, confrelid)"
        );
        let references = connection.run(&references).await?;
        // An index depends on the columns of its expressions, or on a constraint that has its columns.
        let columns = format!(
            "SELECT attname, attgenerated = '', attname <> ALL (ARRAY[{}]::name[]) AND EXISTS ( \
               SELECT FROM pg_index WHERE indrelid = attrelid AND (indisunique OR indisexclusion) \
               AND (attnum = ANY (indkey) OR EXISTS (SELECT FROM pg_depend WHERE objid = indexrelid \
                 AND refobjid = attrelid AND refobjsubid = attnum))), \
             attnotnull, typcategory, typname FROM pg_attribute JOIN pg_type t ON t.oid = atttypid \
             WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
            list(key.iter().map(literal))
        );
        let [has_references, acts_on_delete] =
            [0, 1].map(|column| references.value(column) == Some("t"));
        let mut constraints = Self { has_references, acts_on_delete, ..Self::default() };
        for row in connection.run(&columns).await?.rows {
            let [name, is_stored, is_unique, refuses_null, category, type_name] =
                [0, 1, 2, 3, 4, 5].map(|column| row[column].as_deref().unwrap_or_default());
            let column = quote(name);
            let spare = match (refuses_null, category, type_name) {
                ("f", ..) => Some("NULL".to_owned()),
                (_, "S", _) => Some("'~' || to_hex(noetl_number)".to_owned()),
                (_, "N", _) => Some(format!("(SELECT max({column}) FROM {table}) + noetl_number")),
                (_, _, "uuid") => Some("gen_random_uuid()".to_owned()),
                _ => None,
            };
            constraints.stored_columns.extend((is_stored == "t").then(|| column.clone()));
            constraints.unique.extend((is_unique == "t").then_some(Unique { column, spare }));
        }
        Ok(constraints)
    }
}
