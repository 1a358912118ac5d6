//! `ALTER TABLE`, for a table that SQL writes.
//!
//! The rows are copied into a new table beside the live one, which takes its writes from the switch
//! on. The views on it keep their state: each reads the new rows in the columns that it was made with.

use noetl_catalog::{Edit, PUBLIC, describe};
use noetl_core::{Error, Result};
use noetl_pb::{
    CatalogObject, Column, Expr, Input, Literal, Materialize, Node, Project, Step, StepKind,
    expr::Kind, node::Op,
};
use noetl_plan::{Builder, route};

use super::WrittenTable;
use crate::relation::{backfill, stored, written_table};

/// Where a column of the new table gets its values.
#[derive(Clone, PartialEq)]
pub enum Filling {
    /// From the old column at this place.
    Column(u32),
    /// This text in every row, or NULL.
    Value(Option<String>),
}

pub struct AlteredTable {
    /// The table first, and then those that read it.
    pub steps: Vec<Step>,
    /// The nodes that fill the table until the switch.
    pub filling: Vec<Node>,
}

fn expr(kind: Kind, column: &Column) -> Expr {
    Expr { r#type: column.r#type.clone(), kind: Some(kind) }
}

/// `fillings` has one for each of the new table's columns.
pub fn plan_alteration(
    edit: &Edit<'_>,
    object: &CatalogObject,
    table: WrittenTable,
    mut fillings: Vec<Filling>,
    locale: noetl_types::Locale,
) -> Result<AlteredTable> {
    let (live, mut builder) = (edit.step_of(object)?, crate::builder(edit.block()));
    let (old_node, old_columns) =
        stored(live).map(|(relation, rows)| (relation.node, &rows.columns))?;
    builder.set_step(&table.name, false);
    let step = written_table(&mut builder, table);
    let step = Step { nodes: builder.take_nodes(), ..step };
    let (relation, new) = stored(&step)?;
    let hidden = (0..).zip(old_columns).filter(|(_, column)| column.hidden);
    fillings.extend(hidden.map(|(place, _)| Filling::Column(place)));

    let value = |(filling, column): (&Filling, &Column)| match filling.clone() {
        Filling::Column(place) => expr(Kind::Column(place), column),
        Filling::Value(text) => expr(Kind::Literal(Literal { text }), column),
    };
    let exprs = fillings.iter().zip(&new.columns).map(value).collect();
    let old = backfill(&mut builder, live)?;
    let node = builder.add(
        Op::Project(Project { exprs }),
        vec![Input::local(old.node)],
        new.columns.clone(),
        false,
    );
    let key = relation.layout.as_ref().map_or(&[][..], |layout| &layout.key);
    let mut filling = builder.take_nodes();
    // A column that changes its type is cast in the session's zone.
    filling.iter_mut().for_each(|node| node.locale = locale.to_string());
    // It stores rows as the Table that will have its id does.
    filling.push(Node {
        id: relation.node,
        step: step.name.clone(),
        inputs: vec![route(&noetl_pb::Stream { node, ..new.clone() }, key)],
        columns: new.columns.clone(),
        op: Some(Op::Materialize(Materialize { layout: relation.layout.clone() })),
        ..Node::default()
    });

    let change = Change {
        old_node,
        old_columns,
        new_node: relation.node,
        new_columns: &new.columns,
        fillings,
    };
    let mut steps = vec![step.clone()];
    let readers = edit.pipeline_of(object)?.steps.iter().filter(|own| own.kind() == StepKind::View);
    for reader in readers.filter(|own| own.nodes.iter().any(|node| change.is_read_by(node))) {
        let Some(view) = edit.catalog().in_schema(PUBLIC, &reader.name) else { continue };
        noetl_catalog::check_readable(view)?;
        steps.push(change.carry_over(reader.clone(), view, &mut builder)?);
    }
    Ok(AlteredTable { steps, filling })
}

struct Change<'a> {
    old_node: u64,
    old_columns: &'a [Column],
    new_node: u64,
    new_columns: &'a [Column],
    fillings: Vec<Filling>,
}

impl Change<'_> {
    fn is_read_by(&self, node: &Node) -> bool {
        node.inputs.iter().any(|input| input.node == self.old_node)
    }

    fn place_of(&self, old: u32) -> Option<u32> {
        self.fillings
            .iter()
            .position(|filling| *filling == Filling::Column(old))
            .filter(|place| {
                self.new_columns[*place].r#type == self.old_columns[old as usize].r#type
            })
            .map(|place| place as u32)
    }

    /// Has a view or an index read the new table through a Project.
    fn carry_over(
        &self,
        mut reader: Step,
        view: &CatalogObject,
        builder: &mut Builder,
    ) -> Result<Step> {
        // Only a view that an earlier change has carried over has that already.
        while let Some(place) = reader
            .nodes
            .iter()
            .position(|node| self.is_read_by(node) && !matches!(node.op, Some(Op::Project(_))))
        {
            let exprs =
                (0..).zip(self.old_columns).map(|(at, column)| expr(Kind::Column(at), column));
            let (id, op) =
                (builder.fresh_id(), Some(Op::Project(Project { exprs: exprs.collect() })));
            let inputs = std::mem::replace(&mut reader.nodes[place].inputs, vec![Input::local(id)]);
            let (step, columns) = (reader.name.clone(), self.old_columns.to_vec());
            reader.nodes.insert(place, Node { id, step, inputs, columns, op, ..Node::default() });
        }
        let nodes = reader.nodes.clone();
        for node in reader.nodes.iter_mut().filter(|node| self.is_read_by(node)) {
            node.inputs = vec![Input::local(self.new_node)];
            let Some(Op::Project(project)) = &mut node.op else { continue };
            for (output, value) in (0..).zip(&mut project.exprs) {
                let Some(Kind::Column(old)) = value.kind else { continue };
                if self.place_of(old).is_none() && is_used(&nodes, node.id, output) {
                    let column = &self.old_columns[old as usize].name;
                    let verb = if self.fillings.contains(&Filling::Column(old)) {
                        "change the type of"
                    } else {
                        "drop"
                    };
                    let message = format!(
                        "cannot {verb} column \"{column}\": the {} uses it; drop that first",
                        describe(view)
                    );
                    return Err(Error::failed(message).with_sqlstate("2BP01"));
                }
                value.kind = Some(
                    self.place_of(old).map_or(Kind::Literal(Literal::default()), Kind::Column),
                );
            }
        }
        // A query finds an index's columns by the table's names for them.
        let index = reader.relation.as_mut().filter(|relation| relation.indexed_columns > 0);
        for column in index
            .and_then(|index| index.layout.as_mut())
            .into_iter()
            .flat_map(|layout| &mut layout.columns)
        {
            let old = self.old_columns.iter().position(|own| own == column);
            if let Some(new) = old.and_then(|old| self.place_of(old as u32)) {
                column.name.clone_from(&self.new_columns[new as usize].name);
            }
        }
        Ok(reader)
    }
}

/// Whether anything but a Backfill, which only passes it on, reads a column of a node.
fn is_used(nodes: &[Node], node: u64, column: u32) -> bool {
    fn reads(expr: &Expr, column: u32) -> bool {
        match &expr.kind {
            Some(Kind::Call(call)) => call.arguments.iter().any(|argument| reads(argument, column)),
            kind => *kind == Some(Kind::Column(column)),
        }
    }
    let mut readers = nodes.iter().filter(|own| own.inputs.iter().any(|input| input.node == node));
    readers.any(|reader| match &reader.op {
        Some(Op::Backfill(_)) => is_used(nodes, reader.id, column),
        Some(Op::Project(project)) => project.exprs.iter().any(|value| reads(value, column)),
        _ => true,
    })
}
